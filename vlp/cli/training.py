"""`vlp train`, `vlp plan`, `vlp recipes`, `vlp presets` and `vlp doctor`."""

import json
import sys
from contextlib import redirect_stdout
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from data_pipelines.errors import InputError
from data_pipelines.progress import one_line
from vlp.cli.garbage_collection import importing_torch
from vlp.cli.options import AsJson
from vlp.cli.printing import print_table

if TYPE_CHECKING:
    from vlp.train.profiling.storage_traffic import DataTraffic

RecipeName = Annotated[str, Argument(metavar="RECIPE", help="A recipe's name (see `vlp recipes`) or a YAML file.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Recipe keys to override, such as train.steps=100.")
]


def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train a model, or resume its run.

    To resume, repeat the command. `vlp recipes RECIPE` prints every key that you can set.
    """
    _check_arguments([recipe, *(overrides or ())])
    with importing_torch():
        from vlp.config.recipe import load_recipe
        from vlp.train import entry, launch

        loaded = load_recipe(recipe, overrides or ())
    entry.train(loaded)
    launch.leave_ranks()


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpus: Annotated[int, Option(min=1, help="The total number of GPUs, on all machines.")] = 1,
    memory_gb: Annotated[float, Option(min=0.001, help="The memory of each GPU, in GB.")] = 80,
    tflops: Annotated[
        float, Option(min=0.001, help="The TFLOP/s that each GPU sustains. A run logs this as `tflops`.")
    ] = 300,
    gb_per_s: Annotated[float, Option(min=0.001, help="The bandwidth from each GPU to the others, in GB/s.")] = 50,
    gpus_per_machine: Annotated[
        int, Option(min=1, help="The GPUs in each machine, which share one cache of shards.")
    ] = 8,
    storage_gb_per_s: Annotated[
        float, Option(min=0.001, help="The bandwidth between each machine and remote storage, in GB/s.")
    ] = 1,
    as_json: AsJson = False,
) -> None:
    """Estimate a run's memory, network traffic and time.

    It compares DDP and the three ZeRO stages. It needs no GPU, and downloads no shard.
    """
    _check_arguments([recipe, *(overrides or ())])
    from vlp.config.recipe import load_recipe
    from vlp.train.profiling.plan import Cluster, plan

    result = plan(
        load_recipe(recipe, overrides or ()),
        Cluster(gpus, memory_gb, tflops, gb_per_s, gpus_per_machine, storage_gb_per_s),
    )
    if as_json:
        lists = {name: [row._asdict() for row in getattr(result, name)] for name in ("estimates", "sources")}
        print(json.dumps(result._asdict() | lists | {"checkpoint": result.checkpoint._asdict()}))
        return
    millions = result.parameters / 1e6
    print(f"{millions:,.1f}M parameters, and {result.gflops_per_sample:,.2f} GFLOP a sample on {result.data}.")
    print(f"Estimates for each of {gpus:,} GPUs with {memory_gb:g} GB, {tflops:g} TFLOP/s and {gb_per_s:g} GB/s:")
    print("Launch  Micro-batch  Model GB  Peak GB  Longest texts  Sent GB a step  Seconds a step     Hours")
    for estimate in result.estimates:
        print(
            f"{estimate.launch:<6}{estimate.micro_batch_size:>13,}{estimate.model_gb:>10.1f}{estimate.memory_gb:>9.1f}"
            f"{estimate.longest_texts_gb:>15.1f}"
            f"{estimate.traffic_gb:>16.2f}{estimate.step_seconds:>16.3f}{estimate.hours:>10,.1f}"
            f"{'' if estimate.fits else '  may not fit'}"
        )
    for source in result.sources:
        _print_traffic(source)
    save = result.checkpoint
    print(f"A checkpoint: {save.size_gb:,.2f} GB, for which training waits {save.stall_seconds:,.2f} s.")
    print(f"  To a bucket: {save.requests:,} requests and {save.written_gb:,.2f} GB, in {save.commit_seconds:,.0f} s.")
    print(f"  To resume under ZeRO, each rank reads {save.resume_gb:,.2f} GB.")


def _print_traffic(source: "DataTraffic") -> None:
    samples = "no stated counts" if source.samples is None else f"{source.samples:,} samples"
    print(one_line(f"{source.name}: {source.shards:,} shards, {samples}, {source.size_gb:,.1f} GB."))
    print(
        f"  Each launch: {source.startup_requests:,} requests, {source.startup_gb:,.1f} GB and "
        f"{source.startup_seconds:,.0f} s before its first step."
    )
    print(f"  A batch has {source.lanes} lanes, which each read shards of their own.")
    print(f"  Each epoch: {source.epoch_requests:,} requests and {source.epoch_gb:,.1f} GB.")
    if source.cache_gb is None:
        print("  Every launch downloads all the shards to count them. `vlp index` does that once.")
    else:
        print(f"  Each machine's cache: up to {source.cache_gb:,.1f} GB.")


def recipes(name: Annotated[str | None, Argument(metavar="[NAME]", help="The recipe to print.")] = None) -> None:
    """List the shipped recipes, or print one as YAML."""
    from vlp.config.recipe_files import find_recipe, shipped_recipes

    if name is None:
        headings = {shipped: path.read_text("utf-8").splitlines()[0] for shipped, path in shipped_recipes().items()}
        print_table([shipped, heading.removeprefix("# ")] for shipped, heading in headings.items())
        return
    from vlp.config.recipe import printed_recipe

    full = printed_recipe(name)
    lines = find_recipe(name).read_text(encoding="utf-8-sig").splitlines()
    print(*takewhile(lambda line: line.startswith("#"), lines), full, sep="\n", end="")


def presets(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="The preset whose path to print.")] = None,
) -> None:
    """List the launch presets, or print the path of one.

    A preset is a file for accelerate's --config_file, a Slurm script or a Kubernetes manifest.
    """
    from vlp.config.recipe_files import shipped_presets
    from vlp.config.validation import suggestion

    paths = shipped_presets()
    if name is None:
        print_table([shipped, str(path)] for shipped, path in paths.items())
    elif name in paths:
        print(paths[name])
    else:
        raise InputError(f"No preset is named {name!r}.{suggestion(name, paths)} `vlp presets` lists them.")


def doctor(as_json: AsJson = False) -> None:
    """Check a distributed launch before a long run.

    It trains a small model for one step on all ranks, and compares the gradient with that of a single process.
    """
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to standard output.
        from vlp.train import launch
        from vlp.train.doctor import diagnose

        accelerator = launch.start("auto")
        diagnosis = diagnose(accelerator)
        accelerator.end_training()
    outcome = "OK: the gradient equals" if diagnosis.healthy else "FAILED: the gradient differs from"
    figures = f"relative error {diagnosis.error:.1e}, limit {diagnosis.tolerance:.0e}"
    if accelerator.is_main_process:
        print(diagnosis.to_json() if as_json else f"{diagnosis.launch}\n{outcome} one process's ({figures}).")
    raise Exit(0 if diagnosis.healthy else 1)


def _check_arguments(words: list[str]) -> None:
    """Catches two common slips: a flag where a key belongs, and a pattern that the shell has expanded."""
    if flag := next((word for word in words if word.startswith("-")), None):
        raise InputError(
            f"There is no option {flag}. A run takes a recipe and keys, as in `clip-vit-b32 data.train=shards/ "
            'train.batch_size=256`. The manual\'s page "Coming from open_clip" has the key for each of its flags.'
        )
    for key, following in pairwise(word.partition("=")[0] for word in words):
        if key == following and key.endswith((".train", "data")):  # Else only the last shard would be read.
            raise InputError(
                f"{key} is given more than once. Put a pattern in quotes, so that the shell leaves it whole: "
                f"'{key}=shards/{{000..999}}.tar'."
            )
