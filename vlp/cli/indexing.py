"""`vlp index`."""

import json
from typing import Annotated

from typer import Argument, Option

from data_pipelines.errors import InputError
from data_pipelines.progress import one_line
from vlp.cli.options import AsJson


def index(
    data: Annotated[str, Argument(metavar="DATA", help="Tar shards: a folder, a pattern or a URL.")],
    to: Annotated[
        str | None, Option(metavar="URL", help="The folder or URL for the index. [default: beside the shards]")
    ] = None,
    workers: Annotated[int, Option(min=0, help="The number of processes. Each reads one shard at a time.")] = 8,
    rank: Annotated[int, Option(min=0, help="This machine's number, from 0.")] = 0,
    world_size: Annotated[int, Option(min=1, help="The number of machines that share the work.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Index shards, so that training starts sooner.

    It reads each shard once, and stores its sample count and offsets.
    If it is interrupted, the same command continues it.
    """
    if rank >= world_size:
        raise InputError(f"--rank counts from 0, so it must be below --world-size, which is {world_size}.")
    from data_pipelines.tools.indexing import index_shards

    result = index_shards(data, to, workers, rank, world_size)
    if as_json:
        print(json.dumps(result._asdict()))
        return
    print(f"Indexed {result.indexed_now:,} of {result.shards:,} shards.")
    if result.samples is None:
        print(f"{result.left_to_others:,} are left to the other ranks. The last to finish completes the index.")
    else:
        print(one_line(f"The index is complete, with {result.samples:,} samples. Train with data.train={result.data}"))
