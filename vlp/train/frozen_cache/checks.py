"""Tries the cache on one tower before step 1: it is used only where it gives what the tower itself does."""

import copy
from contextlib import suppress

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from data_pipelines.streaming.batch import Tokens
from vlp.encoders.attention import Grid
from vlp.encoders.tower import Tower
from vlp.modeling.collator import ImageKeys
from vlp.train.frozen_cache.cached_tower import CachedTower, pixel_keys
from vlp.train.frozen_cache.frozen_part import FrozenPart
from vlp.train.frozen_cache.rows import Output, RowFormat, count_of, parts_of

_TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.1}


class NotCacheable(Exception):
    """Its text says why, as the end of a sentence."""


def checked_cache(tower: Tower, part: FrozenPart, inputs: Tensor | Tokens) -> CachedTower:
    """A cache in memory that holds the outputs for `inputs`. Raises `NotCacheable`."""
    generator = torch.cuda if part.device.type == "cuda" else torch
    random_state = generator.get_rng_state()
    with part.autocast():
        output = part(inputs)
    if not torch.equal(random_state, generator.get_rng_state()):
        raise NotCacheable("it has dropout. Name it in optim.freeze, which turns that off")
    if not all(isinstance(tensor, Tensor) for tensor in parts_of(output)):
        raise NotCacheable("its layers give more than a tensor")
    if any(tensor.requires_grad for tensor in parts_of(output)):
        raise NotCacheable("weights below its frozen layers are trained. Freeze its embeddings too")
    cached = CachedTower(part, inputs, RowFormat.of(output, inputs), {})
    try:
        with torch.no_grad(), part.autocast():
            expected = tower(inputs)
            with cached.serving(tower):
                for half in torch.arange(count_of(inputs)).flip(0).chunk(2):  # Training mixes its batches anew, too.
                    tower(_only(inputs, half, part.device))
                generator.set_rng_state(random_state)
                if isinstance(inputs, Tokens):
                    actual = tower(inputs)
                else:
                    actual = tower(inputs[:0], keys=ImageKeys(pixel_keys(inputs), []))
        expected, actual = _values(expected, inputs), _values(actual, inputs)
        agrees = (actual - expected).norm() <= _TOLERANCES[part.precision] * expected.norm()
    except (RuntimeError, ValueError, TypeError, IndexError) as error:  # Each design fails in its own way.
        raise NotCacheable("its frozen layers cannot be skipped") from error
    if not agrees:
        raise NotCacheable("its output depends on more than what its last frozen layer makes of each sample")
    return cached


def check_checkpointing(tower: Tower, cached: CachedTower, inputs: Tensor | Tokens) -> None:
    """Raises `NotCacheable` unless a pass with activation checkpointing calls the last frozen layer exactly once.

    timm may call that layer's parts instead, or run it again in the backward pass. Either would be on a wrong input.
    """
    if not cached.part.layers:
        return
    trial, calls = copy.deepcopy(tower), list[None]()
    trial.recompute_activations()
    trial.get_submodule(cached.part.layers[-1]).register_forward_pre_hook(lambda *_: calls.append(None))
    with torch.enable_grad(), cached.serving(trial), suppress(CheckpointError):  # A second call may end in that.
        with cached.part.autocast():
            total = _values(trial(inputs), inputs).sum()
        if total.requires_grad:
            total.backward()
    if len(calls) != 1:
        raise NotCacheable(
            "its activation checkpointing cannot skip the frozen layers. Set train.activation_checkpointing=false"
        )


def _only(inputs: Tensor | Tokens, indices: Tensor, device: torch.device) -> Tensor | Tokens:
    return inputs.only(indices).to(device) if isinstance(inputs, Tokens) else inputs[indices.to(device)]


def _values(output: Output, inputs: Tensor | Tokens) -> Tensor:
    """Flat, in fp32, and without the padding."""
    if isinstance(inputs, Tokens) and isinstance(output, Tensor) and output.ndim == 3:
        output = output[Grid.of(inputs).token_mask]
    return torch.cat([part.float().flatten() for part in parts_of(output)])
