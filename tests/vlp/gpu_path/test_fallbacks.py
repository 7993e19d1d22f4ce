"""What a run does when a kernel is wrong, a graph does not compile, or memory runs out."""

from argparse import Namespace
from unittest import mock

import pytest
import torch

from data_pipelines.errors import InputError
from tests.support import families, faults, runs
from tests.support.cpu_varlen import packed_attention_on_cpu
from tests.support.tuned_path import tuned_path_on_cpu
from vlp.config.recipe import load_recipe
from vlp.config.recipe_files import shipped_recipes
from vlp.families.contrastive.model import DualEncoder
from vlp.tf32 import tf32
from vlp.train import launch, trainer
from vlp.train.engines.dry_run import DryRun
from vlp.train.engines.engine import Engine
from vlp.train.engines.precision import fast_math

HALF = "train.precision=bf16", "train.micro_batch_size=16"
COMPILED = *HALF, "train.compile=true"
ONE_LAYER = "model.image.layers=1", "model.text.layers=1"
NO_ATTENTION, NO_COMPILE = "Turned off variable-length attention", "Turned off torch.compile"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return families.train(tmp_path_factory.mktemp("plain"), "clip", *HALF)


def warned(run, capsys):
    """The terminal's text, once each warning is shown to be in the report too, or in neither."""
    terminal, report = " ".join(capsys.readouterr().err.split()), (run / "report.html").read_text()
    for warning in (NO_ATTENTION, NO_COMPILE, "ran out of memory with"):
        assert (warning in terminal) == (warning in report)
    return terminal


@pytest.mark.parametrize("kind", ["raises", "ignores-causality", "wrong-backward", "nan"])
def test_a_wrong_attention_kernel_is_turned_off(tmp_path, capsys, plain, kind):
    with packed_attention_on_cpu(), faults.wrong_kernel(kind):
        families.train(tmp_path, "clip", *HALF)
    terminal = warned(tmp_path, capsys)
    assert NO_ATTENTION in terminal and ("no kernel image" if kind == "raises" else "in text.stack.blocks.") in terminal
    assert runs.largest_difference(runs.weights(tmp_path), runs.weights(plain)) == 0


def test_blocks_stay_compiled_when_only_attention_is_wrong(tmp_path, capsys, plain):
    with tuned_path_on_cpu() as counts, faults.wrong_kernel("ignores-causality"):
        families.train(tmp_path, "clip", *COMPILED)
    terminal = warned(tmp_path, capsys)
    assert NO_ATTENTION in terminal and NO_COMPILE not in terminal
    assert counts.graphs_after_step == [5] * 4 and counts.graph_runs == 5 * 5
    assert runs.column(tmp_path, "loss") == pytest.approx(runs.column(plain, "loss"), rel=1e-3)


@pytest.mark.parametrize(("kind", "cause"), [("raises", "Python.h"), ("wrong-gradient", "gradient is 20.")])
def test_compilation_that_fails_is_turned_off_and_attention_stays_packed(tmp_path, capsys, plain, kind, cause):
    with tuned_path_on_cpu(faults.wrong_backend(kind)) as counts:
        families.train(tmp_path, "clip", *COMPILED)
    terminal = warned(tmp_path, capsys)
    assert NO_COMPILE in terminal and cause in terminal and NO_ATTENTION not in terminal
    assert counts.graph_runs <= 1 and counts.kernel_calls["backward"] >= 2 * 4
    assert runs.column(tmp_path, "loss") == pytest.approx(runs.column(plain, "loss"), rel=0.01)


@pytest.mark.parametrize(
    ("kind", "from_graph", "more", "cause"),
    [
        ("wrong-without-gradients", 1, "train.micro_batch_size=8", "its output is 200.0% from"),
        ("fails-to-launch", 4, "model.text.dropout=0.1", "Triton Error"),
    ],
)
def test_the_graphs_of_the_gradient_cache_and_of_dropout_are_checked_too(
    tmp_path, capsys, kind, from_graph, more, cause
):
    with tuned_path_on_cpu(faults.wrong_backend(kind, from_graph)) as counts:
        families.train(tmp_path, "clip", *COMPILED, *ONE_LAYER, more)
    terminal = warned(tmp_path, capsys)
    assert NO_COMPILE in terminal and "On the first micro-batch" in terminal and cause in terminal
    assert counts.graphs_after_step == [4] * 4


@pytest.mark.parametrize("kind", ["raises", "fails-to-launch"])
def test_a_graph_that_fails_only_in_training_is_turned_off_too(tmp_path, capsys, plain, kind):
    with tuned_path_on_cpu(faults.wrong_backend(kind, from_graph=3)) as counts, mock.patch.object(DryRun, "_try"):
        families.train(tmp_path, "clip", *COMPILED, "train.activation_checkpointing=true")
    terminal = warned(tmp_path, capsys)
    assert terminal.count(NO_COMPILE) == 1 and "At step 1, it raised" in terminal
    assert counts.graphs_after_step == [3] * 4
    assert runs.column(tmp_path, "loss") == pytest.approx(runs.column(plain, "loss"), rel=0.01)


def test_running_out_of_memory_in_the_check_changes_nothing_in_the_run(tmp_path, capsys):
    with tuned_path_on_cpu(faults.wrong_backend("out-of-memory")) as counts:
        families.train(tmp_path, "clip", *COMPILED, *ONE_LAYER)
    terminal = warned(tmp_path, capsys)
    assert "Warning" not in terminal and "16 to a forward pass" in terminal and counts.graph_runs == 3 + 4 * 3


def test_an_error_that_is_not_the_kernels_is_not_hidden(tmp_path):
    broken = mock.patch.object(DualEncoder, "scale", side_effect=ZeroDivisionError)
    with packed_attention_on_cpu(), broken, pytest.raises(ZeroDivisionError):
        families.train(tmp_path, "clip", *HALF)


def test_the_check_leaves_the_run_as_it_was(tmp_path):
    keys = runs.CONVOLUTIONAL, "model.text.dropout=0.2", *HALF
    with packed_attention_on_cpu():
        checked = families.train(tmp_path / "checked", "clip", *keys, "train.micro_batch_size=auto")
        with mock.patch.object(DryRun, "_try"):
            unchecked = families.train(tmp_path / "unchecked", "clip", *keys)
    assert runs.largest_difference(runs.weights(checked), runs.weights(unchecked)) == 0


def test_auto_halves_the_micro_batch_until_the_first_fits(tmp_path, capsys, tiny_run):
    with faults.out_of_memory(above=7):
        runs.train(tmp_path, "train.micro_batch_size=auto")
    terminal = warned(tmp_path, capsys)
    assert "Micro-batches of 16 ran out of memory. Going on with 4." in terminal and "4 to a forward pass" in terminal
    assert runs.largest_difference(runs.weights(tmp_path), runs.weights(tiny_run)) < 1e-5


def test_a_resumed_run_keeps_the_size_that_auto_came_to(tmp_path):
    keys = "train.micro_batch_size=auto", "model.image.dropout=0.3"
    with faults.out_of_memory(above=7):
        losses = runs.column(runs.train(tmp_path / "run", *keys), "loss")
    (tmp_path / "run/checkpoints/step-00000004").rename(tmp_path / "aside")
    assert runs.column(runs.train(tmp_path / "run", *keys), "loss") == losses


def test_a_run_that_cannot_take_a_step_back_halves_at_its_next_launch(tmp_path, capsys, tiny_run):
    """As under DDP or ZeRO."""
    on_several_ranks = mock.patch.object(trainer.Trainer, "_can_retry_step", return_value=False)
    batch_loss, losses = DualEncoder.batch_loss, []

    def failing(*arguments):
        losses.append(batch_loss(*arguments))
        if len(losses) == 3:
            raise torch.OutOfMemoryError
        return losses[-1]

    with on_several_ranks, mock.patch.object(DualEncoder, "batch_loss", failing):
        with pytest.raises(InputError, match="Step 3 ran out of memory.* same command.* micro-batches of 8"):
            runs.train(tmp_path, "train.micro_batch_size=auto")
        capsys.readouterr()
        runs.train(tmp_path, "train.micro_batch_size=auto")
    assert "8 to a forward pass" in warned(tmp_path, capsys)
    assert runs.largest_difference(runs.weights(tmp_path), runs.weights(tiny_run)) < 1e-5
    # Activation checkpointing changes what fits, so the size is found again.
    runs.train(tmp_path, "train={micro_batch_size: auto, activation_checkpointing: true, steps: 5}")
    assert "16 to a forward pass" in warned(tmp_path, capsys)


def test_auto_runs_a_step_again_that_ran_out_of_memory_amid_its_backward_passes(tmp_path, capsys):
    keys, backward, passes = (runs.CONVOLUTIONAL, "train.save_every=0"), Engine.backward, []

    def failing(*arguments):
        backward(*arguments)
        passes.append(None)
        if len(passes) == 3:
            raise torch.OutOfMemoryError

    with mock.patch.object(Engine, "backward", failing):
        retried = runs.train(tmp_path / "retried", *keys, "train.micro_batch_size=auto")
    assert "Step 3 ran out of memory with micro-batches of 16, and was run again with 8." in warned(retried, capsys)
    # The same change of size, made by hand at a checkpoint.
    by_hand = runs.train(tmp_path / "by-hand", *keys, "train.save_every=2")
    (by_hand / "checkpoints/step-00000004").rename(tmp_path / "aside")
    runs.train(by_hand, *keys, "train.micro_batch_size=8")
    assert runs.column(retried, "step") == [1, 2, 3, 4]
    assert runs.largest_difference(runs.weights(retried), runs.weights(by_hand)) == 0


def test_running_out_of_memory_for_good_names_the_settings(tmp_path):
    with mock.patch.object(DualEncoder, "batch_loss", side_effect=torch.OutOfMemoryError):
        with pytest.raises(InputError, match="out of memory. Set train.micro_batch_size to auto"):
            runs.train(tmp_path / "fixed")
        with pytest.raises(InputError, match="out of memory. Set train.activation_checkpointing=true"):
            runs.train(tmp_path / "auto", "train.micro_batch_size=auto")


def test_the_full_size_recipes_fit_their_micro_batches_to_the_gpu():
    for name in shipped_recipes():
        recipe = load_recipe(name, runs.WITHOUT_HUB.get(name, ()))
        assert (recipe.train.micro_batch_size == "auto") != name.startswith("demo"), name


@pytest.mark.parametrize(
    ("has_bf16", "launcher", "chosen"), [(True, None, "bf16"), (False, None, "fp16"), (False, "no", "fp32")]
)
def test_a_gpu_without_bf16_gets_fp16(monkeypatch, has_bf16, launcher, chosen):
    monkeypatch.setattr(launch, "has_fast_bf16", lambda _: has_bf16)
    assert launch._chosen_precision("auto", Namespace(mixed_precision=launcher), on_gpu=True, large=False) == chosen


@pytest.mark.parametrize(("precision", "enabled"), [("bf16", True), ("fp16", True), ("fp32", False)])
def test_tf32_is_on_in_mixed_precision_and_only_during_a_step(precision, enabled):
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark

    before = flags()
    with fast_math(torch.device("cuda"), precision):
        assert flags() == (enabled, enabled, True)
    assert flags() == before


def test_a_program_may_have_chosen_tf32_through_torchs_newer_api():
    matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    with tf32(False):  # Restores the process's own afterwards.
        matmul.fp32_precision = convolution.fp32_precision = "tf32"
        with fast_math(torch.device("cuda"), "fp32"):
            assert not matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
        assert matmul.fp32_precision == convolution.fp32_precision == "tf32"
