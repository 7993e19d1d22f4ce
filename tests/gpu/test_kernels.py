"""Packed attention, compiled blocks, and a step without host syncs, on a GPU."""

import copy
import math
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch

from data_pipelines.streaming.batch import Tokens
from tests.gpu.compiled import compiles_graphs, on_tuned_path
from tests.gpu.device import DEVICE, TUNED, cases, turn_off_tf32
from tests.support import runs, short_attention_error
from vlp.encoders import attention
from vlp.encoders.settings import TextSettings
from vlp.encoders.text import TextTransformer
from vlp.train import launch, setup
from vlp.train.engines.compiling import BlockCompiler
from vlp.train.gradient_cache import accumulate_gradient
from vlp.train.trainer import Trainer
from vlp.train.training_data import open_stream


@contextmanager
def host_syncs_forbidden():
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def gradient(tower, tokens, direction, dtype):
    tower.zero_grad()
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        (tower(tokens).float() * direction).sum().backward()
    return torch.cat([weight.grad.flatten() for weight in tower.parameters()])


@pytest.mark.parametrize("causal", cases(True, False))
def test_packed_attention_gives_the_padded_gradients(causal, monkeypatch):
    turn_off_tf32()
    torch.manual_seed(0)
    tower = TextTransformer(TextSettings(width=128, heads=2, layers=3, causal=causal), 500, 77).to(DEVICE)
    compiled = copy.deepcopy(tower)
    BlockCompiler(compiled)
    texts = [torch.randint(500, (length,)).tolist() for length in [1, 77, *torch.randint(2, 40, (62,)).tolist()]]
    tokens, direction = Tokens.pack(texts).map(lambda x: x.to(DEVICE)), torch.randn(64, 128).to(DEVICE)
    assert attention.Layout.of(tokens, 77, causal, torch.bfloat16, 64).offsets is not None
    exact = gradient(tower, tokens, direction, torch.float32)
    packed = gradient(tower, tokens, direction, torch.bfloat16)
    with compiles_graphs():
        packed_compiled = gradient(compiled, tokens, direction, torch.bfloat16)
    packed_fp16 = gradient(tower, tokens, direction, torch.float16)
    monkeypatch.setattr(attention, "_has_varlen_kernel", lambda *_: False)
    padded = gradient(tower, tokens, direction, torch.bfloat16)
    errors = [float((found - exact).norm() / exact.norm()) for found in (packed, packed_compiled, padded, packed_fp16)]
    print("relative to padded fp32 (packed, compiled, padded, packed fp16):", errors)
    assert max(errors[:2]) < min(0.02, 1.5 * errors[2])
    assert errors[3] < 0.003


@pytest.mark.skipif(DEVICE != "cuda", reason="Triton's kernels need a GPU")
def test_short_attention_gives_the_outputs_and_gradients_of_fp32():
    for dtype, tolerance in ((torch.bfloat16, 0.01), (torch.float16, 0.002)):
        assert short_attention_error.largest(DEVICE, dtype, head_widths=(16, 64)) < tolerance


def test_a_step_never_waits_for_the_device(tmp_path, capsys):
    recipe = runs.tiny(f"out={tmp_path}", *TUNED, "train.micro_batch_size=8", "optim.ema=0.9", "data.workers=2")
    with on_tuned_path(capsys):
        trainer = Trainer(recipe, launch.start(recipe.train.precision))
        assert launch.precision_of(trainer.accelerator) == "bf16"
        steps = trainer.loader.steps(1, 4)
        trainer._queue_step(1, next(steps)).wait()
        with host_syncs_forbidden() if DEVICE == "cuda" else nullcontext():
            readouts = [trainer._queue_step(step, batches) for step, batches in enumerate(steps, start=2)]
    assert all(math.isfinite(readout.wait()["loss"]) for readout in readouts)


def test_compiled_replay_draws_the_same_dropout():
    recipe = runs.tiny(*TUNED, "train.micro_batch_size=8", "model.image.dropout=0.3", "model.text.dropout=0.3")
    accelerator, module = launch.start(recipe.train.precision), setup.starting_module(recipe)
    loader = setup.build_loader(recipe, open_stream(recipe), module, accelerator.device)
    BlockCompiler(module.to(DEVICE))
    engine, embeddings = setup.build_engine(recipe, module, accelerator, passes=2), []
    module.register_forward_hook(
        lambda _module, _batch, out: embeddings.append(torch.cat([out["image"], out["text"]]).detach())
    )
    batches = next(loader.steps(1, 1))
    with compiles_graphs():
        for seed in (1, 2):
            accumulate_gradient(engine, batches, seed)
    cached, _, replayed, other_seed = embeddings[:4]
    assert (cached - replayed).abs().max() < 0.02 < 0.1 < (cached - other_seed).abs().max()
