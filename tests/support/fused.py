"""The shipped fused recipes, small enough to train in a second."""

from benchmarks.fused import shrunk
from tests.support import runs

RECIPES = shrunk.RECIPES
# Adam would make whole steps of the rounding noise in gradients that should be 0, such as a key's bias.
_BUDGET = (
    "train={steps: 4, batch_size: 8, log_every: 1, save_every: 2, precision: fp32, compile: false}",
    "optim={lr: 0.001, warmup: 2, eps: 0.001}",
    "eval={}",
)


def overrides(name, *more):
    """Of an odd width, so that two ranks cannot split every parameter evenly."""
    return (*shrunk.overrides(name, width=15, heads=3, layers=2, samples=48), *_BUDGET, *more)


def tiny(name, *more):
    return runs.tiny(*overrides(name, *more), recipe=name)


def train(out, name, *more):
    return runs.train(out, *overrides(name, *more), recipe=name)
