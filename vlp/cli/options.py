"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ModelName = Annotated[str, Argument(metavar="MODEL", help="A run folder, a checkpoint or a model folder.")]
Data = Annotated[str, Argument(metavar="DATA", help="Shards by path or URL, or anything that `vlp pack` takes.")]
Split = Annotated[str | None, Option("--split", help="The split to read, where the data has several.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone on standard output.")]
Images = Annotated[Path | None, Option("--images", help="The folder of the images that an annotation file names.")]
Templates = Annotated[
    list[str] | None,
    Option(
        "--template", help="A prompt with {} for the label; repeat it to average several. [default: a photo of a {}.]"
    ),
]
