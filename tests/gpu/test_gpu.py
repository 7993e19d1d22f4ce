"""What only a GPU can show."""

import copy
import math
import os
import warnings

import pytest
import torch

import vlp
from data_pipelines.batch import Tokens
from tests.support import foreign, fused, runs
from tests.support.files import jpeg
from tests.support.heads import HEADS
from vlp.encoders import attention
from vlp.encoders.settings import TextSettings
from vlp.encoders.text import TextTransformer
from vlp.train import launch, setup
from vlp.train.gradient_cache import accumulate_gradient
from vlp.train.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WIDE = [f"model.{tower}.{key}" for tower in ("image", "text") for key in ("width=64", "heads=2")]
TUNED = [*WIDE, "train.precision=auto", "train.compile=true"]


def gradient(tower, tokens, direction, dtype):
    tower.zero_grad()
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        (tower(tokens).float() * direction).sum().backward()
    return torch.cat([weight.grad.flatten() for weight in tower.parameters()])


@pytest.mark.parametrize("causal", [True, False])
def test_packed_attention_gives_the_padded_gradients(causal, monkeypatch):
    torch.manual_seed(0)
    tower = TextTransformer(TextSettings(width=128, heads=2, layers=3, causal=causal), 500, 77).cuda()
    compiled = copy.deepcopy(tower)
    compiled.compile_blocks()
    texts = [torch.randint(500, (length,)).tolist() for length in [1, 77, *torch.randint(2, 40, (62,)).tolist()]]
    tokens, direction = Tokens.pack(texts).map(torch.Tensor.cuda), torch.randn(64, 128).cuda()
    assert attention.Layout.of(tokens, 77, causal, torch.bfloat16, 64).offsets is not None
    exact = gradient(tower, tokens, direction, torch.float32)
    packed = [gradient(model, tokens, direction, torch.bfloat16) for model in (tower, compiled)]
    packed_fp16 = gradient(tower, tokens, direction, torch.float16)
    monkeypatch.setattr(attention, "_has_varlen_kernel", lambda *_: False)
    padded = gradient(tower, tokens, direction, torch.bfloat16)
    errors = [float((found - exact).norm() / exact.norm()) for found in (*packed, padded, packed_fp16)]
    print("relative to padded fp32 (packed, compiled, padded, packed fp16):", errors)
    assert max(errors[:2]) < min(0.02, 1.5 * errors[2])
    assert errors[3] < 0.003


def test_a_step_never_waits_for_the_device(tmp_path):
    recipe = runs.tiny(f"out={tmp_path}", *TUNED, "train.micro_batch_size=8", "optim.ema=0.9", "data.workers=2")
    trainer = Trainer(recipe, launch.start("auto"))
    assert launch.precision_of(trainer.accelerator) == "bf16"
    steps = trainer.loader.steps(1, 4)
    trainer._queue_step(1, next(steps)).wait()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        readouts = [trainer._queue_step(step, batches) for step, batches in enumerate(steps, start=2)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(math.isfinite(readout.wait()["loss"]) for readout in readouts)


def test_compiled_replay_draws_the_same_dropout():
    recipe = runs.tiny(*TUNED, "train.micro_batch_size=8", "model.image.dropout=0.3", "model.text.dropout=0.3")
    accelerator, method = launch.start("auto"), setup.starting_method(recipe)
    loader = setup.build_loader(recipe, setup.open_stream(recipe), method, accelerator.device)
    engine, seen = setup.build_engine(recipe, method, accelerator, passes=2), []
    method.register_forward_hook(
        lambda _module, _batch, out: seen.append(torch.cat([out["image"], out["text"]]).detach())
    )
    batches = next(loader.steps(1, 1))
    for seed in (1, 2):
        accumulate_gradient(engine, batches, seed)
    cached, _, replayed, other_seed = seen[:4]
    assert (cached - replayed).abs().max() < 0.02 < 0.1 < (cached - other_seed).abs().max()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_and_resumes(tmp_path, precision):
    common = [*WIDE, "train.steps=30", "train.save_every=20", "optim.warmup=15", "train.activation_checkpointing=true"]
    evaluated = "eval={test: {task: classification, data: 'scenes:classes:60'}}"
    exact = runs.column(runs.train(tmp_path / "exact", *common), "loss")
    settings = [*common, evaluated, f"train.precision={precision}", "train.compile=true"]
    half = runs.column(runs.train(tmp_path / "half", *settings), "loss")
    assert sum(half[-10:]) == pytest.approx(sum(exact[-10:]), rel=0.1)
    (tmp_path / "half/checkpoints/step-00000030").rename(tmp_path / "aside")
    assert runs.column(runs.train(tmp_path / "half", *settings), "loss") == pytest.approx(half, abs=0.05)


def test_zero_stages_train_on_the_gpu(tmp_path):
    """One rank each, side by side."""
    common = [*TUNED, "train.steps=8", "train.save_every=4", "train.micro_batch_size=8", "optim.ema=0.9"]
    expected = runs.column(runs.train(tmp_path / "plain", *common), "loss")
    names = ("zero1", "zero2", "zero3", "zero2-offload", "zero3-offload")
    for attempt in ("fresh", "resumed"):
        launched = {
            name: runs.start(
                [
                    *runs.launcher(*runs.preset(name), processes=1),
                    "-m",
                    "vlp.train",
                    runs.TINY,
                    f"out={tmp_path / name}",
                    *common,
                ],
                env=os.environ,
            )
            for name in names
        }
        for name, process in launched.items():
            _, log = runs.finish(process)
            assert f"1 process on cuda under ZeRO-{name[4]}, in bf16" in log
            assert ("Resuming from step 4" in log) == (attempt == "resumed")
            assert runs.column(tmp_path / name, "loss") == pytest.approx(expected, abs=0.05)
            (tmp_path / name / "checkpoints/step-00000008").rename(tmp_path / f"{name}-{attempt}")


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_batch_norm_and_bert_train_on_the_gpu(tmp_path, stage):
    flags, under = (runs.preset(f"zero{stage}"), f" under ZeRO-{stage}") if stage else ([], "")
    settings = runs.CONVOLUTIONAL, runs.BERT, "train.precision=auto", "train.micro_batch_size=8"
    command = [*runs.launcher(*flags, processes=1), "-m", "vlp.train", runs.TINY, f"out={tmp_path}", *settings]
    assert f"1 process on cuda{under}, in bf16" in runs.finish(runs.start(command, env=os.environ))[1]
    assert all(norm > 0 for norm in runs.column(tmp_path, "grad_norm"))


@pytest.mark.parametrize("kind", ["clip", "siglip", "siglip2", "align"])
def test_an_imported_model_gives_the_cpus_vectors(tmp_path, kind):
    for part in foreign.transformers_model(kind)[:3]:
        part.save_pretrained(tmp_path)

    def vectors(**options):
        model = vlp.load(tmp_path, **options)
        return torch.cat([model.embed_images([jpeg(1), jpeg(2, (30, 90))]), model.embed_texts(["a cat", "a"])])

    torch.testing.assert_close(vectors(device="cuda"), vectors(device="cpu"), atol=1e-4, rtol=0)
    torch.testing.assert_close(vectors(device="cuda", precision="bf16"), vectors(device="cpu"), atol=0.05, rtol=0)


@pytest.mark.parametrize("head", HEADS)
def test_a_grounding_model_trains_and_gives_the_cpus_scores(tmp_path, head):
    run = runs.train(tmp_path, *HEADS[head], "train.precision=auto", recipe=runs.GROUNDING)
    assert all(0 < norm < math.inf for norm in runs.column(run, "grad_norm"))
    on_gpu, on_cpu = (
        vlp.load(run, device=name).ground(jpeg(1), ["a ring"], threshold=0)[0] for name in ("cuda", "cpu")
    )
    assert on_gpu.score == pytest.approx(on_cpu.score, abs=1e-3)


@pytest.mark.parametrize("recipe", ["vilt-b32", "uniter", "lxmert", "unified-vlp", "simvlm", "unit"])
def test_a_fused_model_follows_fp32_on_the_packed_kernels(tmp_path, recipe):
    wide = "model.fusion={width: 64, heads: 2}"
    exact = fused.train(tmp_path / "exact", recipe, wide)
    tuned = fused.train(tmp_path / "tuned", recipe, wide, "train={precision: auto, compile: true}")
    assert runs.column(tuned, "loss") == pytest.approx(runs.column(exact, "loss"), rel=0.03)


@pytest.mark.parametrize("recipe", ["captioning", "simvlm"])
def test_captions_are_the_cpus(tmp_path, recipe):
    run = fused.train(tmp_path, recipe)
    assert len({vlp.load(run, device=name).caption(jpeg(1), beams=3) for name in ("cuda", "cpu")}) == 1
