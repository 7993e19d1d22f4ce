"""Self-attention over short sequences on a GPU, in bf16: our Triton kernels beside torch's default ones.

    python -m benchmarks.speed.attention [--lengths FILE]

Each side starts from the QKV projection's output, and its backward pass ends with that tensor's gradient.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from triton.testing import do_bench

from benchmarks.speed import figures
from benchmarks.speed.sides import HARDWARE
from benchmarks.speed.step import captions
from vlp.encoders.attention import Layout, load_short_attention

HEAD_WIDTH = 64


def cases(lengths_file):
    """A name, the number of heads and of tokens, and the layout."""
    lengths = [len(caption) for caption in captions(lengths_file, 1024, 1)[0]]
    offsets = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
    yield "captions", 8, sum(lengths), Layout(len(lengths), True, offsets, 77)
    for name, heads, images, tokens in (("B/32", 12, 1024, 50), ("B/16", 12, 512, 197), ("L/14", 16, 128, 257)):
        yield f"ViT-{name}", heads, images * tokens, Layout(images)


def microseconds(attend, qkv):
    """Of the forward pass and of the backward pass."""
    attended = attend(qkv)
    backward = partial(torch.autograd.grad, attended, qkv, torch.randn_like(attended), retain_graph=True)
    return [round(1000 * do_bench(run, return_mode="median")) for run in (partial(attend, qkv), backward)]


def torchs_attention(layout, qkv):
    return layout.attend(*qkv.unbind(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lengths", type=Path, help="default: generated")
    options = parser.parse_args()
    print(HARDWARE)
    load_short_attention(torch.device("cuda"))
    for name, heads, tokens, layout in cases(options.lengths):
        qkv = torch.randn(tokens, 3, heads, HEAD_WIDTH, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        figures.record(f"{name}, torch", microseconds(partial(torchs_attention, layout), qkv))
        figures.record(f"{name}, vlp", microseconds(layout.attend_short, qkv))


if __name__ == "__main__":
    main()
