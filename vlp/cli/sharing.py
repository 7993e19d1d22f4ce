"""`vlp export` and `vlp push`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from data_pipelines.outputs import output_folder, writing_new_folder
from vlp.cli.options import ModelName

Format = Annotated[
    Literal["vlp", "transformers", "open_clip", "onnx"], Option(help="The library that will load the model.")
]


def export(
    model: ModelName,
    out: Annotated[Path, Argument(metavar="OUT", help="A new or empty folder.")],
    format: Format = "transformers",
) -> None:
    """Export a model to transformers, open_clip or ONNX.

    It also writes a model card, and checks that the exported model gives the same outputs.
    """
    out = output_folder(out)
    from vlp.hub import exporting
    from vlp.hub.loading import load_module

    module = load_module(model)
    with writing_new_folder(out) as scratch:
        classes, notes, _ = exporting.export(module, scratch, format)
    message = f"Wrote {out}."
    if format != "vlp":
        how = f"as {' and '.join(classes)}" if classes else f"in {format}"
        message += f" It loads {how}, with the same outputs."
    print(message, *notes, sep="\n")


def push(
    model: ModelName,
    repository: Annotated[str, Argument(metavar="REPO", help="OWNER/NAME on the Hugging Face Hub.")],
    format: Format = "vlp",
    private: Annotated[
        bool, Option("--private", help="Create a private repository. An existing public one is refused.")
    ] = False,
) -> None:
    """Upload a model to the Hugging Face Hub.

    It also uploads a model card. The token comes from `hf auth login` or $HF_TOKEN.
    """
    from vlp import load

    print(f"Pushed to {load(model, device='cpu').push_to_hub(repository, format=format, private=private)}")
