"""The error of the short attention kernels. On a CPU, they need TRITON_INTERPRET=1."""

from itertools import product

import torch
from torch.nn.functional import scaled_dot_product_attention

LENGTHS = ([1, 5, 33, 77, 2, 3, 32], [50, 128, 197])
"""One batch for each size of tile, with sequences that end before, at and after a tile's end."""


def largest(device, dtype, head_widths):
    """Of any output or gradient, relative to the norm of torch's in fp64."""
    from vlp.encoders.short_attention import short_attention

    torch.manual_seed(0)
    errors = []
    for lengths, causal, head_width in product(LENGTHS, (False, True), head_widths):
        qkv = torch.randn(sum(lengths), 3, 2, head_width, dtype=dtype, device=device, requires_grad=True)
        offsets = torch.tensor([0, *lengths], device=device).cumsum(0).int()
        attended = short_attention(qkv, offsets, max(lengths), causal)[0]
        sequences = (sequence.permute(1, 2, 0, 3) for sequence in qkv.double().split(lengths))
        exact = torch.cat([scaled_dot_product_attention(*parts, is_causal=causal) for parts in sequences], 1)
        exact, direction = exact.transpose(0, 1), torch.randn_like(attended)
        gradients = (torch.autograd.grad(out, qkv, direction.to(out.dtype))[0].unbind(1) for out in (attended, exact))
        for actual, expected in [(attended.detach(), exact.detach()), *zip(*gradients, strict=True)]:
            errors.append((actual.double() - expected).norm() / expected.norm())
    return float(torch.stack(errors).max())
