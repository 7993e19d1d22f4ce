"""`vlp pack`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlp.cli.options import Images


def pack(
    source: Annotated[str, Argument(metavar="SOURCE", help="Class folders or a COCO captions file.")],
    out: Annotated[Path, Argument(metavar="OUT", help="The folder for the shards.")],
    images: Images = None,
    format: Annotated[str | None, Option(help="The layout of SOURCE, if it is not recognised.")] = None,
    resize: Annotated[int | None, Option(min=1, help="Shrink images to this shorter side, in pixels.")] = None,
    shard_size: Annotated[int, Option(min=1, max=1_000_000, help="Samples in a shard.")] = 5000,
) -> None:
    """Turn images and captions into shuffled webdataset shards."""
    from data_pipelines.pack import SKIPPED_NAME, Packer
    from data_pipelines.sources import open_source

    report = Packer(shard_size, resize).pack(source, open_source(source, images, format), out)
    print(f"Packed {report.samples:,} samples into {report.shards:,} shard{'s' * (report.shards > 1)} in {out}.")
    if report.skipped:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in report.skipped.most_common())
        print(f"Skipped {report.skipped.total():,}: {causes}. {out / SKIPPED_NAME} names each one.")
