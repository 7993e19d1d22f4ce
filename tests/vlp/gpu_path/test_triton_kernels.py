"""Our Triton kernels under Triton's interpreter, and where compiled blocks use them."""

import os
import sys
from importlib.util import find_spec

import pytest
import torch

from data_pipelines.streaming.batch import Tokens
from data_pipelines.transforms import crops
from tests.support import runs
from tests.support.tuned_path import tuned_path_on_cpu
from vlp.encoders import attention
from vlp.encoders.settings import TextSettings
from vlp.encoders.text import TextTransformer
from vlp.train.engines.compiling import BlockCompiler

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Only the CUDA builds of torch bring Triton.")

INTERPRETED = """
import torch
from data_pipelines.transforms import crops
from tests.support import short_attention_error

crops._check(crops.Crops._resize_in_triton, torch.device("cpu"))
print(short_attention_error.largest("cpu", torch.float32, head_widths=(16,)))
"""


@pytest.mark.skipif(torch.__version__ < "2.14", reason="The interpreter of torch 2.11's Triton fails on NumPy 2.5.")
def test_the_kernels_give_torchs_results():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(runs.ROOT)}
    assert float(runs.finish(runs.start([sys.executable, "-c", INTERPRETED], env=environment))[0]) < 1e-5


def test_only_compiled_blocks_in_half_precision_use_short_attention(monkeypatch):
    from vlp.encoders import short_attention

    launches = []

    def launch(kernel, _qkv, offsets, *tensors, limit, causal):
        launches.append((kernel.__name__, offsets.tolist(), limit, causal))
        tensors[-1].zero_()

    def has_short_attention(_device):
        return True

    monkeypatch.setattr(short_attention, "_launch", launch)
    monkeypatch.setattr(attention, "has_short_attention", has_short_attention)
    tower = TextTransformer(TextSettings(width=32, heads=2, layers=2), 50, 77)

    def launched(lengths, half=True):
        launches.clear()
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            tower(Tokens.pack([[1] * length for length in lengths])).float().sum().backward()
        return launches

    with tuned_path_on_cpu() as counts:
        assert launched([3, 5]) == []
        compiler = BlockCompiler(tower)
        assert launched([3, 5]) == [(name, [0, 3, 8], 77, True) for name in ("_forward", "_backward")]
        assert launched([77, 77]) == [(name, [0, 77, 154], 77, True) for name in ("_forward", "_backward")]
        assert launched([77, 77], half=False) == []
        assert compiler.failure is None and not counts.graph_breaks


def test_a_gpu_on_which_triton_fails_says_so_and_resizes_without_it(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(crops, "_check", fail)
    with pytest.warns(UserWarning, match="without Triton: Failed to find C compiler"):
        assert not crops._has_resize_kernel.__wrapped__(torch.device("cuda"))
