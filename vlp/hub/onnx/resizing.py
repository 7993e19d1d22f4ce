"""A model's `Preprocess` as ONNX nodes, so that a file takes an image of any size and sees the pixels that we do.

ONNX's own Resize rounds unlike Pillow and torch, so the filters are written out. Lengths are float64 scalars.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from data_pipelines.transforms.preprocess import LONG_TO_SHORT, MAX_ELONGATION, MAX_SHRINKING, TIE_BREAK, Preprocess
from vlp.hub.export_check import refusal
from vlp.hub.onnx.builder import DOUBLE, FLOAT, INT32, INT64, UINT8, OnnxBuilder, Symbol

_RADIUS = {"bilinear": 1.0, "bicubic": 2.0}
_PILLOW_BITS = 22
_HALVINGS = 24  # Those that `_largest_grid` of the preprocessing takes to reach its tolerance.


def image_input(op: OnnxBuilder, name: str = "image") -> Symbol:
    prefix = name.removesuffix("image")
    return op.input(name, UINT8, [f"{prefix}height", f"{prefix}width", 3])


def sides(image: Symbol) -> tuple[Symbol, Symbol]:
    """(height, width)"""
    shape = image.op.Shape(image).to(DOUBLE)
    return shape.at(0), shape.at(1)


def vector(op: OnnxBuilder, *scalars: Any) -> Symbol:
    return op.Concat(*(op.Unsqueeze(scalar, [0]) for scalar in scalars), axis=0)


def preprocessed(image: Symbol, rule: Preprocess) -> Symbol:
    """(H, W, 3) uint8 to the (h, w, 3) uint8 that the model sees."""
    if rule.interpolation not in _RADIUS:
        raise refusal("ONNX", "it resizes by `nearest`. Train it with model.preprocess.interpolation=bilinear")
    if rule.resize == "pad":
        return _padded(image, rule)
    if rule.resize == "keep_ratio":
        return _resized(image, *_size_with_ratio_kept(image, rule), rule)
    if rule.patch_size:
        rows, columns = (_fitted_grid if rule.resize == "fit" else _largest_grid)(image, rule, float(rule.patch_size))
        return _resized(image, rows * float(rule.patch_size), columns * float(rule.patch_size), rule)
    return _centre_crop(image, rule)


def _centre_crop(image: Symbol, rule: Preprocess) -> Symbol:
    op, side = image.op, float(rule.resize_to or rule.size)
    if rule.resize == "squash":
        size = op.constant([side, side])
    else:
        shape = vector(op, *sides(image))
        short = op.ReduceMin(shape)
        kept = op.Where(op.ReduceMax(shape) > short * float(MAX_ELONGATION), short, shape)
        image = _cut(image, op.Floor((shape - kept) / 2.0), kept)
        size = op.Floor(side * kept / short)
    rounded = op.Round if rule.like == "open_clip" else op.Floor
    corner = rounded((size - float(rule.size)) / 2.0)
    return _cut(_resized(image, size.at(0), size.at(1), rule), corner, float(rule.size))


def _cut(image: Symbol, corner: Symbol, size: Any) -> Symbol:
    return image.op.Slice(image, corner.to(INT64), (corner + size).to(INT64), [0, 1])


def _size_with_ratio_kept(image: Symbol, rule: Preprocess) -> tuple[Symbol, Symbol]:
    """`Preprocess.resized_size`, as (height, width)."""
    op, size, longest = image.op, float(rule.size), float(rule.longest)
    height, width = sides(image)
    short, long = op.Min(height, width), op.Max(height, width)
    exact = op.Where(long / short * size > longest, longest * short / long, size)
    new_short = op.Max(op.Round(exact), 1.0)
    source = op.Where(op.Abs(new_short - short) > 0.0, exact, new_short) if rule.like == "transformers" else new_short
    new_long = op.Min(op.Floor(source * long / short), longest)
    return op.Where(width < height, new_long, new_short), op.Where(width < height, new_short, new_long)


def _fitted_grid(image: Symbol, rule: Preprocess, patch: float) -> tuple[Symbol, Symbol]:
    op = image.op
    shape = vector(op, *sides(image))
    short = op.ReduceMin(shape)
    scaled = op.Where(shape > short, shape * (float(rule.size) / short), float(rule.size))
    fitted = op.Floor(scaled * op.Min(float(int(LONG_TO_SHORT * rule.size)) / op.ReduceMax(scaled), 1.0) + 0.5)
    grid = op.Max(op.Floor(fitted / patch), 1.0)
    return grid.at(0), grid.at(1)


def _largest_grid(image: Symbol, rule: Preprocess, patch: float) -> tuple[Symbol, Symbol]:
    op = image.op
    shape = vector(op, *sides(image))

    def halved(_: Symbol, bounds: Symbol) -> Symbol:
        middle = (bounds.at(0) + bounds.at(1)) / 2.0
        grid = op.Ceil(shape * middle / patch)
        fits = grid.at(0) * grid.at(1) <= (rule.size // patch) ** 2
        return op.Where(fits, vector(op, middle, bounds.at(1)), vector(op, bounds.at(0), middle))

    grid = op.Ceil(shape * op.repeat(_HALVINGS, op.constant([1e-6, 100.0]), DOUBLE, halved).at(0) / patch)
    return grid.at(0), grid.at(1)


def _resized(image: Symbol, height: Symbol, width: Symbol, rule: Preprocess) -> Symbol:
    """The antialiased resize of Pillow, or of torch on uint8. Both are in fixed point, and round after each axis."""

    def width_first() -> Symbol:
        return _resized_rows(_transposed(_resized_rows(_transposed(image), width, rule)), height, rule)

    def height_first() -> Symbol:
        return _transposed(_resized_rows(_transposed(_resized_rows(image, height, rule)), width, rule))

    if rule.like == "transformers":
        return width_first()
    # Pillow 13 starts with the height if that loses over twice as many pixels.
    op, (old_height, old_width) = image.op, sides(image)
    return op.choose(old_height - height > op.Max((old_width - width) * 2.0, 0.0), height_first, width_first)


def _resized_rows(image: Symbol, new_length: Symbol, rule: Preprocess) -> Symbol:
    op, length = image.op, sides(image)[0]
    scale = length / new_length
    stretch = op.Max(scale, 1.0)
    support = stretch * _RADIUS[rule.interpolation]
    centres = scale * (op.Range(0.0, new_length, 1.0) + 0.5)
    first = op.Max(op.Floor(centres - support + 0.5), 0.0)
    stop = op.Min(op.Floor(centres + support + 0.5), length)
    sources = first + _column(op.Range(0.0, op.ReduceMax(stop - first, keepdims=0), 1.0))
    weights = _kernel((sources - centres + 0.5) * (1.0 / stretch), rule, -0.5) * (sources < stop).to(DOUBLE)
    weights = weights / op.ReduceSum(weights, [0])
    if rule.like == "open_clip":
        one = op.constant(2.0**_PILLOW_BITS)
    else:  # torch takes the most bits with which every weight fits an int16.
        powers = 2.0 ** np.arange(_PILLOW_BITS + 1)
        fits = op.ReduceMax(weights, keepdims=0) * powers + 0.5 < 2.0**15
        one = op.ReduceMax(fits.to(DOUBLE) * powers, keepdims=0)
    integers = (weights * one + op.Sign(weights) * 0.5).to(INT32)
    sums = _weighted_rows(image, op.Min(sources, length - 1.0), integers, INT32)
    return op.Clip((sums + (one / 2.0).to(INT32)) / one.to(INT32), np.int32(0), np.int32(255)).to(UINT8)


def _padded(image: Symbol, rule: Preprocess) -> Symbol:
    """OWLv2's rule. Its blur and its interpolation are one filter here, so a sum can round to the next level."""
    op, size = image.op, float(rule.size)
    image = _reduced(image, op.Ceil(op.Max(*sides(image)) / (MAX_SHRINKING * size)))
    height, width = sides(image)
    side = op.Max(height, width)
    padding = vector(op, 0.0, 0.0, 0.0, side - height, side - width, 0.0).to(INT64)
    square = op.Pad(image, padding, np.uint8(rule.pad_value))

    sigma = op.Max((side / size - 1.0) / 2.0, 0.0)
    reach = op.Ceil(sigma * 3.0)
    offsets = op.Reshape(op.Range(op.Neg(reach), reach + 1.0, 1.0), [-1, 1, 1])
    spread = offsets / op.Max(sigma, 1e-9)
    gaussian = op.Exp(spread * spread * -0.5)
    # torch finds these in fp32.
    centres = ((side / size).to(FLOAT).to(DOUBLE) * (np.arange(size) + 0.5) - 0.5).to(FLOAT).to(DOUBLE)
    radius = _RADIUS[rule.interpolation]
    nearest = op.Floor(centres) + np.arange(1 - radius, radius + 1)[:, None]
    weights = gaussian / op.ReduceSum(gaussian) * _kernel(nearest - centres, rule, -0.75)
    last = side - 1.0
    sources = last - op.Abs(last - op.Abs(op.Clip(nearest, 0.0, last) + offsets))  # Reflected at the edges.
    sources, weights = (op.Reshape(table, [-1, rule.size]) for table in (sources, weights.to(FLOAT)))
    square = _along_both_axes(square, lambda rows: _weighted_rows(rows, sources, weights, FLOAT))
    return op.Clip(op.Round(square + np.float32(TIE_BREAK)), np.float32(0), np.float32(255)).to(UINT8)


def _reduced(image: Symbol, factor: Symbol) -> Symbol:
    """Pillow's `reduce`: the mean of each square of `factor` pixels a side, in its fixed point."""
    op, counts = image.op, []

    def summed(rows: Symbol) -> Symbol:
        length = sides(rows)[0]
        sources = op.Range(0.0, length, factor) + _column(op.Range(0.0, factor, 1.0))
        counts.append(op.ReduceSum((sources < length).to(DOUBLE), [0], keepdims=0))
        return _weighted_rows(rows, op.Min(sources, length - 1.0), (sources < length).to(INT32), INT32)

    def means() -> Symbol:
        sums = _along_both_axes(image, summed).to(DOUBLE)
        areas = op.Unsqueeze(_column(counts[1]) * counts[0], [2])
        multipliers = op.Floor(op.Div(2.0**24, areas).to(FLOAT)).to(DOUBLE)
        return op.Floor((sums + op.Floor(areas / 2.0)) * multipliers / 2.0**24).to(UINT8)

    return op.choose(factor > 1.0, means, lambda: op.Identity(image))


def _weighted_rows(image: Symbol, sources: Symbol, weights: Symbol, dtype: Any) -> Symbol:
    """(H, W, 3) to (S, W, 3) sums of the rows at (T, S) `sources`. One term at a time, which spares the memory."""
    op, rows, weights = image.op, sources.to(INT64), image.op.Unsqueeze(weights, [2, 3])
    zero = op.constant(np.zeros((1, 1, 1), dtype.numpy()))
    return op.repeat(
        op.Shape(rows).at(0), zero, dtype, lambda tap, total: total + image.at(rows.at(tap)).to(dtype) * weights.at(tap)
    )


def _kernel(offsets: Symbol, rule: Preprocess, a: float) -> Symbol:
    """The triangle, or Keys' cubic with the parameter `a`."""
    op = offsets.op
    x = op.Abs(offsets)
    if rule.interpolation == "bilinear":
        return op.Max(1.0 - x, 0.0)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1.0, (((x - 5.0) * x + 8.0) * x - 4.0) * a
    return op.Where(x < 1.0, near, op.Where(x < 2.0, far, 0.0))


def _along_both_axes(image: Symbol, filter_rows: Callable[[Symbol], Symbol]) -> Symbol:
    """The width first."""
    return filter_rows(_transposed(filter_rows(_transposed(image))))


def _transposed(image: Symbol) -> Symbol:
    return image.op.Transpose(image, perm=[1, 0, 2])


def _column(values: Symbol) -> Symbol:
    return values.op.Unsqueeze(values, [1])
