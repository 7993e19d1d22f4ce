"""Fused AdamW and Muon: parameter groups, the learning rate schedule, and the EMA of the weights."""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from data_pipelines.progress import counted
from vlp.config.schema import OptimSettings, Recipe
from vlp.train.optim.freezing import LAYER, freeze_weights
from vlp.train.optim.muon import step_matrices

EMA = "ema"
_NEVER_DECAYED = ("positions", "pos_embed", "cls_token")


class EagerAdamW(AdamW):
    """torch's AdamW without its guards for `torch.compile`. They import the compiler, as slow to import as torch."""

    add_param_group = inspect.unwrap(AdamW.add_param_group)
    zero_grad = inspect.unwrap(AdamW.zero_grad)
    step = torch.no_grad()(inspect.unwrap(AdamW.step))


def build_optimiser(module: nn.Module, settings: OptimSettings, adamw: type[AdamW] = EagerAdamW) -> AdamW:
    embedding_ids = {id(part.weight) for part in module.modules() if isinstance(part, nn.Embedding)}
    parameters = dict(module.named_parameters())
    members = defaultdict(list)
    for name, scale in freeze_weights(module, settings).items():
        weight = parameters[name]
        is_matrix = weight.ndim > 1 and id(weight) not in embedding_ids and not name.endswith(_NEVER_DECAYED)
        is_hidden = is_matrix and min(weight.shape[:2]) > 1 and bool(LAYER.match(name))
        decay = settings.weight_decay if is_matrix else 0.0
        members[decay, scale, is_hidden and settings.name == "muon"].append(weight)
    groups = [
        {"params": weights, "weight_decay": decay, "lr_scale": scale, "muon": muon}
        for (decay, scale, muon), weights in members.items()
    ]
    optimiser = adamw(groups, settings.lr, settings.betas, settings.eps, fused=True)
    if settings.name == "muon":
        optimiser.register_step_pre_hook(step_matrices)
    if settings.ema:
        optimiser.register_step_post_hook(_update_ema)
    return optimiser


def state_names(settings: OptimSettings) -> tuple[str, ...]:
    """The optimiser's tensors for each parameter."""
    return ("exp_avg", "exp_avg_sq", EMA) if settings.ema else ("exp_avg", "exp_avg_sq")


def start_state(optimiser: Optimizer, weights: Iterable[torch.Tensor], settings: OptimSettings) -> None:
    """Makes the state now, not at the first update, so that it can be saved and restored at any step."""
    under_muon = {weight for group in optimiser.param_groups if group["muon"] for weight in group["params"]}
    for weight in weights:
        state = {
            key: weight.detach().clone() if key == EMA else torch.zeros_like(weight) for key in state_names(settings)
        }
        if weight in under_muon:
            state["exp_avg_sq"] = weight.new_empty(0)
        optimiser.state[weight] = {"step": torch.zeros((), device=weight.device), **state}


def learning_rate(recipe: Recipe, step: int) -> float:
    """Steps count from 1. The warm-up ends at the peak, and the last step still learns a little."""
    warmup = recipe.warmup_steps
    if step <= warmup:
        return recipe.optim.lr * step / warmup
    if recipe.optim.schedule == "wsd":  # Warmup-stable-decay, with the linear cool-down of Hägele et al. (2024).
        return recipe.optim.lr * min(1.0, (recipe.train.steps - step + 1) / recipe.cooldown_steps)
    progress = (step - warmup - 1) / (recipe.train.steps - warmup)
    shapes = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
    return recipe.optim.lr * shapes[recipe.optim.schedule]


def schedule_jump(earlier: Recipe, recipe: Recipe, step: int) -> str | None:
    """A warning if a `wsd` run that took `step` under the `earlier` recipe does not go on from that point of it."""
    if recipe.optim.schedule != "wsd" or not 0 < step < recipe.train.steps:
        return None
    was, now = (learning_rate(launched, step) / launched.optim.lr for launched in (earlier, recipe))
    if math.isclose(was, now):
        return None
    if step < max(earlier.warmup_steps, recipe.warmup_steps) and earlier.warmup_steps != recipe.warmup_steps:
        steps = counted(earlier.warmup_steps, "step")
        advice = f"The warm-up took {steps}: set optim.warmup={earlier.warmup_steps} to keep it."
    elif now < was:
        advice = f"To start the cool-down here, set optim.cooldown={recipe.train.steps - step}."
    else:
        advice = "Its decay had begun. To avoid that, branch from an earlier checkpoint with train.branch_from."
    return f"After step {step:,}, the learning rate jumps from {was:.1%} to {now:.1%} of its peak. {advice}"


def schedule(optimiser: Optimizer, recipe: Recipe, step: int) -> None:
    for group in optimiser.param_groups:
        group["lr"] = learning_rate(recipe, step) * group["lr_scale"]
        # A lower decay at first, or the EMA would stay near the random start.
        group["ema_decay"] = min(recipe.optim.ema, step / (step + 9))


@torch.no_grad()
def _update_ema(optimiser: Optimizer, *_: Any) -> None:
    """The EMA is kept as optimiser state, so ZeRO shards, offloads and gathers it along with Adam's moments."""
    for group in optimiser.param_groups:
        if weights := [weight for weight in group["params"] if group["muon"] or weight.grad is not None]:
            averages = [optimiser.state[weight][EMA] for weight in weights]
            torch._foreach_lerp_(averages, weights, 1 - group["ema_decay"])
