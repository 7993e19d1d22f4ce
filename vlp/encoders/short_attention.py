"""FlashAttention (Dao, 2023) in Triton, for self-attention over short sequences.

torch's kernels are tuned for long sequences: a caption, or ViT-B/32's 50 tokens, leaves most of a tile empty. These
tiles are smaller. The kernels also read the QKV projection's output in place, and write its gradient as one tensor.
They use no atomic additions, so their results repeat exactly.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(1.4426950408889634)
# The fastest on an H100, for web captions and for 50 to 257 tokens.
_FOR_CAPTIONS = {"TILE": 16, "num_warps": 1, "num_stages": 1}
_FOR_IMAGES = {"TILE": 64, "num_warps": 4, "num_stages": 3}
_MAX_MEAN_CAPTION = 32


@triton.jit
def _locate(offsets, tiles, HEADS: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's head, its sequence's first token and length, and its tile's first position."""
    program = tl.program_id(0)
    sequence = program // (tiles * HEADS)
    start = tl.load(offsets + sequence)
    length = tl.load(offsets + sequence + 1) - start
    return program // tiles % HEADS, start.to(tl.int64), length, program % tiles * TILE


@triton.jit
def _load(first_row, positions, length, STRIDE: tl.constexpr, D: tl.constexpr):  # type: ignore[no-untyped-def]
    """(TILE, D), with zeros past the sequence's end."""
    return tl.load(first_row + positions[:, None] * STRIDE + tl.arange(0, D), positions[:, None] < length, 0.0)


@triton.jit
def _store(first_row, positions, length, rows, STRIDE: tl.constexpr, D: tl.constexpr):  # type: ignore[no-untyped-def]
    tl.store(first_row + positions[:, None] * STRIDE + tl.arange(0, D), rows, positions[:, None] < length)


@triton.jit
def _scores(left, right, queries, keys, length, D: tl.constexpr, CAUSAL: tl.constexpr):  # type: ignore[no-untyped-def]
    """Masked attention logits in base 2. The positions `queries` and `keys` broadcast to their shape."""
    visible = keys < length
    if CAUSAL:
        visible = visible & (keys <= queries)
    return tl.where(visible, tl.dot(left, tl.trans(right)) * (_LOG2_E * D**-0.5), -float("inf"))


@triton.jit
def _forward(  # type: ignore[no-untyped-def]
    qkv, offsets, out, log_sums, tiles, HEADS: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr, TILE: tl.constexpr
):
    head, start, length, first = _locate(offsets, tiles, HEADS, TILE)
    if first >= length:
        return
    WIDTH: tl.constexpr = HEADS * D
    qkv += start * 3 * WIDTH + head * D
    queries = first + tl.arange(0, TILE)
    query = _load(qkv, queries, length, 3 * WIDTH, D)
    peak, total = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    attended = tl.zeros([TILE, D], tl.float32)
    for first_key in range(0, first + 1 if CAUSAL else length, TILE):
        keys = first_key + tl.arange(0, TILE)
        key = _load(qkv + WIDTH, keys, length, 3 * WIDTH, D)
        value = _load(qkv + 2 * WIDTH, keys, length, 3 * WIDTH, D)
        scores = _scores(query, key, queries[:, None], keys[None, :], length, D, CAUSAL)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        attended = tl.dot(weights.to(value.dtype), value, attended * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    _store(out + start * WIDTH + head * D, queries, length, attended / total[:, None], WIDTH, D)
    tl.store(log_sums + (start + queries) * HEADS + head, peak + tl.log2(total), queries < length)


@triton.jit
def _query_tile(  # type: ignore[no-untyped-def]
    qkv, out, out_grad, log_sums, queries, length, HEADS: tl.constexpr, D: tl.constexpr
):
    """The queries, their outputs' gradients, and the two terms that the softmax's backward pass needs of each."""
    gradient = _load(out_grad, queries, length, HEADS * D, D)
    delta = tl.sum(gradient.to(tl.float32) * _load(out, queries, length, HEADS * D, D).to(tl.float32), 1)
    log_sum = tl.load(log_sums + queries * HEADS, queries < length, 0.0)
    return _load(qkv, queries, length, 3 * HEADS * D, D), gradient, delta, log_sum


@triton.jit
def _backward(  # type: ignore[no-untyped-def]
    qkv,
    offsets,
    out,
    log_sums,
    out_grad,
    qkv_grad,
    tiles,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    CAUSAL: tl.constexpr,
    TILE: tl.constexpr,
):
    """The gradients of one tile of tokens: as keys and values, and then as queries."""
    head, start, length, first = _locate(offsets, tiles, HEADS, TILE)
    if first >= length:
        return
    WIDTH: tl.constexpr = HEADS * D
    qkv += start * 3 * WIDTH + head * D
    qkv_grad += start * 3 * WIDTH + head * D
    out += start * WIDTH + head * D
    out_grad += start * WIDTH + head * D
    log_sums += start * HEADS + head
    positions = first + tl.arange(0, TILE)

    key = _load(qkv + WIDTH, positions, length, 3 * WIDTH, D)
    value = _load(qkv + 2 * WIDTH, positions, length, 3 * WIDTH, D)
    key_grad, value_grad = tl.zeros([TILE, D], tl.float32), tl.zeros([TILE, D], tl.float32)
    for first_query in range(first if CAUSAL else 0, length, TILE):
        queries = first_query + tl.arange(0, TILE)
        query, gradient, delta, log_sum = _query_tile(qkv, out, out_grad, log_sums, queries, length, HEADS, D)
        scores = _scores(key, query, queries[None, :], positions[:, None], length, D, CAUSAL)
        weights = tl.exp2(scores - log_sum[None, :])
        value_grad = tl.dot(weights.to(gradient.dtype), gradient, value_grad)
        scores_grad = weights * (tl.dot(value, tl.trans(gradient)) - delta[None, :])
        key_grad = tl.dot(scores_grad.to(query.dtype), query, key_grad)
    _store(qkv_grad + WIDTH, positions, length, key_grad * D**-0.5, 3 * WIDTH, D)
    _store(qkv_grad + 2 * WIDTH, positions, length, value_grad, 3 * WIDTH, D)

    query, gradient, delta, log_sum = _query_tile(qkv, out, out_grad, log_sums, positions, length, HEADS, D)
    query_grad = tl.zeros([TILE, D], tl.float32)
    for first_key in range(0, first + 1 if CAUSAL else length, TILE):
        keys = first_key + tl.arange(0, TILE)
        key = _load(qkv + WIDTH, keys, length, 3 * WIDTH, D)
        value = _load(qkv + 2 * WIDTH, keys, length, 3 * WIDTH, D)
        weights = tl.exp2(_scores(query, key, positions[:, None], keys[None, :], length, D, CAUSAL) - log_sum[:, None])
        scores_grad = weights * (tl.dot(gradient, tl.trans(value)) - delta[:, None])
        query_grad = tl.dot(scores_grad.to(key.dtype), key, query_grad)
    _store(qkv_grad, positions, length, query_grad * D**-0.5, 3 * WIDTH, D)


def _launch(kernel: Any, qkv: Tensor, offsets: Tensor, *tensors: Tensor, limit: int, causal: bool) -> None:
    """One program for each tile of each head of each sequence."""
    sequences, (heads, head_width) = len(offsets) - 1, qkv.shape[2:]
    config = _FOR_CAPTIONS if len(qkv) <= _MAX_MEAN_CAPTION * sequences else _FOR_IMAGES
    tiles = -(-limit // config["TILE"])
    kernel[(sequences * heads * tiles,)](qkv, offsets, *tensors, tiles, heads, head_width, causal, **config)


def _empty_outputs(qkv: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    tokens, _parts, heads, head_width = qkv.shape
    return qkv.new_empty(tokens, heads, head_width), qkv.new_empty(tokens, heads, dtype=torch.float32)


@torch.library.custom_op("vlp::short_attention", mutates_args=())
def short_attention(qkv: Tensor, offsets: Tensor, limit: int, causal: bool) -> tuple[Tensor, Tensor]:
    """(T, 3, heads, D) to (T, heads, D), and the (T, heads) log-sum-exps that the backward pass needs.

    `offsets` are (B + 1,), from 0 to T. No sequence is longer than `limit`. D is a power of two, at least 16.
    """
    out, log_sums = _empty_outputs(qkv)
    _launch(_forward, qkv.contiguous(), offsets, out, log_sums, limit=limit, causal=causal)
    return out, log_sums


@torch.library.custom_op("vlp::short_attention_backward", mutates_args=())
def _qkv_gradient(
    qkv: Tensor, offsets: Tensor, out: Tensor, log_sums: Tensor, out_grad: Tensor, limit: int, causal: bool
) -> Tensor:
    qkv_grad = qkv.new_empty(qkv.shape)
    tensors = out, log_sums, out_grad.contiguous(), qkv_grad
    _launch(_backward, qkv.contiguous(), offsets, *tensors, limit=limit, causal=causal)
    return qkv_grad


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, offsets, ctx.limit, ctx.causal = inputs
    ctx.save_for_backward(qkv, offsets, *output)
    ctx.mark_non_differentiable(output[1])


def _input_gradients(ctx: Any, out_grad: Tensor, _log_sums_grad: Tensor) -> tuple[Tensor, None, None, None]:
    return _qkv_gradient(*ctx.saved_tensors, out_grad, ctx.limit, ctx.causal), None, None, None


short_attention.register_fake(_empty_outputs)
short_attention.register_autograd(_input_gradients, setup_context=_save_for_backward)
_qkv_gradient.register_fake(lambda qkv, *_: qkv.new_empty(qkv.shape))
