"""Grounding models on a GPU."""

import math

import pytest

import vlp
from tests.gpu.compiled import on_tuned_path
from tests.gpu.device import BF16, DEVICE, WIDE, cases, turn_off_tf32
from tests.support import grounding_dino, runs
from tests.support.files import jpeg
from tests.support.heads import HEADS


@pytest.mark.parametrize("head", cases(*HEADS))
def test_a_grounding_model_trains_and_gives_the_cpus_scores(tmp_path, head):
    run = runs.train(tmp_path, *HEADS[head], BF16, recipe=runs.GROUNDING)
    assert all(0 < norm < math.inf for norm in runs.column(run, "grad_norm"))
    turn_off_tf32()
    on_gpu, on_cpu = (
        vlp.load(run, device=name).ground(jpeg(1), ["a ring"], threshold=0)[0] for name in (DEVICE, "cpu")
    )
    assert on_gpu.score == pytest.approx(on_cpu.score, abs=1e-3)


def test_compiled_mdetr_starts_at_the_eager_loss(tmp_path, capsys):
    """Only the first loss, because rounding soon changes the Hungarian matching."""
    eager = runs.train(tmp_path / "eager", *WIDE, BF16, "train.steps=2", recipe=runs.GROUNDING)
    with on_tuned_path(capsys):
        compiled = runs.train(tmp_path / "compiled", *WIDE, BF16, "train.compile=true", recipe=runs.GROUNDING)
    assert runs.column(compiled, "loss")[0] == pytest.approx(runs.column(eager, "loss")[0], rel=0.03)
    assert all(0 < norm < math.inf for norm in runs.column(compiled, "grad_norm"))


def test_grounding_dino_fine_tunes_compiled_and_gives_the_cpus_scores(tmp_path, capsys):
    start = grounding_dino.save_random(tmp_path / "start", "mm-grounding-dino", encoder_ffn_dim=64, decoder_ffn_dim=64)
    keys = f"init={start}", "data={train: 'scenes:refs:16', workers: 0, held_out: 0}", BF16
    steps = "train={steps: 4, batch_size: 4, micro_batch_size: 4, log_every: 1, compile: true}"
    with on_tuned_path(capsys):
        run = runs.train(tmp_path / "run", *keys, steps, recipe="grounding-dino")
    assert all(0 < norm < math.inf for norm in runs.column(run, "grad_norm"))
    turn_off_tf32()
    on_gpu, on_cpu = (
        vlp.load(run, device=name).ground(jpeg(1), ["a ring"], threshold=0)[0] for name in (DEVICE, "cpu")
    )
    assert on_gpu.score == pytest.approx(on_cpu.score, rel=0.01)
