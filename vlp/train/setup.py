"""Builds the parts of a run from its recipe, reporting mistakes before the first step."""

import torch
from accelerate import Accelerator
from torch import nn

from data_pipelines.collection import open_collection
from data_pipelines.errors import InputError
from data_pipelines.loader import Loader, micro_batch_slots
from data_pipelines.stream import Stream
from data_pipelines.workers import spare_workers
from vlp import ranks
from vlp.encoders.tower import Tower
from vlp.hub.loading import load_method
from vlp.hub.starting_weights import fresh_method
from vlp.methods.fused import Fused
from vlp.methods.fused_settings import FusedSettings
from vlp.methods.method import Method
from vlp.train import launch
from vlp.train.engine import Engine
from vlp.train.fitting import fitted, refitted
from vlp.train.reporting import say
from vlp.train.settings import Recipe


def open_stream(recipe: Recipe) -> Stream:
    if not recipe.data.sources:
        raise InputError("data.train is not set. Add data.train=PATH: shards, or anything that `vlp pack` takes.")
    if recipe.train.batch_size % ranks.count():
        raise InputError(
            f"train.batch_size {recipe.train.batch_size} cannot be split evenly over {ranks.count()} ranks."
        )
    cache_bytes = round(recipe.data.cache_gb * 1e9)
    sources = [(open_collection(source.path, cache_bytes=cache_bytes), source.weight) for source in recipe.data.sources]
    stream = Stream(sources, recipe.seed, recipe.train.batch_size)
    if len(set(ranks.collect(tuple(collection.fingerprint for collection in stream.collections)))) > 1:
        raise InputError("The ranks see different data at data.train. Every machine needs the same files.")
    return stream


def starting_method(recipe: Recipe, stream: Stream | None = None) -> Method:
    """A fused model's heads follow from the recipe's loss and data."""
    start = load_method(recipe.init) if recipe.init else None
    settings = start.settings if start else recipe.model
    if isinstance(settings, FusedSettings):
        settings = fitted(settings, recipe.loss, (stream or open_stream(recipe)).collections)
    torch.manual_seed(recipe.seed)
    if isinstance(start, Fused):
        return refitted(start, settings)
    return start or fresh_method(settings)


def build_loader(recipe: Recipe, stream: Stream, method: Method, device: torch.device) -> Loader:
    method.use_loss(recipe.loss)
    method.check_data(stream.collections)
    slots = micro_batch_slots(recipe.train.batch_size, ranks.index(), ranks.count(), recipe.train.micro_batch_size)
    workers = spare_workers(device) if recipe.data.workers is None else recipe.data.workers
    return Loader(stream, method.batcher(recipe.data.augment), slots, workers, device)


def build_engine(recipe: Recipe, method: Method, accelerator: Accelerator, passes: int) -> Engine:
    stage = launch.zero_stage(accelerator)
    # A compiled block would hold on to the weights that ZeRO-3 gathers for it.
    compiled = recipe.train.compile and accelerator.device.type == "cuda" and stage < 3
    if compiled:  # The blocks share their code, and need a graph for each tower, micro-batch size and grad mode.
        torch._dynamo.config.recompile_limit = 64
    for tower in (module for module in method.train().modules() if isinstance(module, Tower)):
        if recipe.train.activation_checkpointing:
            tower.recompute_activations()
        if compiled:
            tower.compile_blocks()
    engine_class = Engine
    if stage:
        from vlp.train.zero import ZeroEngine

        engine_class = ZeroEngine
    engine = engine_class(accelerator, method.to(accelerator.device), recipe.optim)
    engine.prepare(passes)
    return engine


def has_batch_norm(method: Method) -> bool:
    return any(isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training for part in method.train().modules())


def announce(recipe: Recipe, method: Method, loader: Loader, accelerator: Accelerator) -> None:
    parameters = sum(weight.numel() for weight in method.parameters())
    samples, batch_size = sum(sum(source.counts) for source in loader.stream.collections), recipe.train.batch_size
    say(f"Training {parameters / 1e6:.1f}M parameters with {launch.describe(accelerator)}.")
    say(
        f"{recipe.train.steps:,} steps of {batch_size:,} samples, {len(loader.slots[0]):,} to a forward pass: "
        f"{recipe.train.steps * batch_size / samples:,.1f} epochs of {samples:,} samples."
    )
    if samples < batch_size:
        say(f"Warning: every batch repeats samples. Set train.batch_size to {samples:,} or less.")
    if has_batch_norm(method):
        say(
            f"Warning: the model has live BatchNorm, which sees {len(loader.slots[0])} samples at a time. The result "
            "depends on the number of ranks and on train.micro_batch_size."
        )
