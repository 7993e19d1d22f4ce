"""Checks, under the user's own launch, that the ranks' gradient equals the one that a single process computes."""

import copy
import json
from dataclasses import replace
from typing import NamedTuple

import torch
from accelerate import Accelerator

from vlp import ranks
from vlp.config.recipe import load_recipe
from vlp.config.schema import Recipe
from vlp.modeling.module import GlobalBatchLossModule
from vlp.train import launch, setup
from vlp.train.gradient_cache import accumulate_gradient
from vlp.train.training_data import open_stream

# Relative to the gradient's norm. A missing rank or a wrong scale gives 0.3 or more.
_TOLERANCES = {"fp32": 1e-4, "bf16": 0.1, "fp16": 0.1}
_SAMPLES_FOR_EACH_RANK = 8


class Diagnosis(NamedTuple):
    """The result of `vlp doctor`: the relative error of a launch's gradient, and the error that is allowed."""

    launch: str
    ranks: int
    zero_stage: int
    error: float
    tolerance: float

    @property
    def healthy(self) -> bool:
        return self.error <= self.tolerance

    def to_json(self) -> str:
        return json.dumps({**self._asdict(), "healthy": self.healthy})


def diagnose(accelerator: Accelerator) -> Diagnosis:
    """One step of the demo model on generated scenes, in two micro-batches on each rank, of uneven sizes."""
    recipe = load_recipe(
        "demo",
        [
            "data.train=scenes:train:256",
            "data.workers=0",
            f"train.batch_size={_SAMPLES_FOR_EACH_RANK * ranks.count() - 1}",
            f"train.micro_batch_size={_SAMPLES_FOR_EACH_RANK // 2}",
            "train.compile=false",
            "optim={name: adamw, clip_norm: 0}",  # The gradient is read from Adam's first moment.
        ],
    )
    error = max(ranks.collect(gradient_error(recipe, accelerator)))
    tolerance = _TOLERANCES[launch.precision_of(accelerator)]
    return Diagnosis(launch.describe(accelerator), ranks.count(), launch.zero_stage(accelerator), error, tolerance)


def gradient_error(recipe: Recipe, accelerator: Accelerator) -> float:
    """The distance between the trainer's first gradient and plain autograd's in fp32, relative to its norm."""
    module = setup.starting_module(recipe)
    reference = copy.deepcopy(module)
    assert isinstance(reference, GlobalBatchLossModule)
    reference.use_loss(recipe.loss)
    loader = setup.build_loader(recipe, open_stream(recipe), module, accelerator.device)
    full_batch_loader = replace(loader, slots=[range(recipe.train.batch_size)], device=torch.device("cpu"))
    (batch,) = next(full_batch_loader.steps(1, 1))
    torch.stack(list(reference.loss_terms(reference(batch), slice(None)).values())).sum().backward()

    engine = setup.build_engine(recipe, module, accelerator, len(loader.slots))
    if engine.loss_scale:
        engine.set_loss_scale(256.0)  # The usual start overflows on purpose, and skips the step.
    accumulate_gradient(engine, next(loader.steps(1, 1)), seed=0, batch_size=recipe.train.batch_size)
    if not engine.step().isfinite():
        return torch.inf
    # After one step, Adam's first moment is the gradient that the optimiser saw, under any engine.
    moments = engine.weights("exp_avg", everywhere=True)
    gradient = torch.cat([moment.flatten() for moment in moments.values()]) / (1 - recipe.optim.betas[0])
    expected = torch.cat([weight.grad.flatten() for weight in reference.parameters() if weight.grad is not None])
    return float((gradient - expected).norm() / expected.norm())
