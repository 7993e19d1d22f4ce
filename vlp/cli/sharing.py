"""`vlp export` and `vlp push`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from data_pipelines.outputs import output_folder, writing_new_folder
from vlp.cli.inputs import distinct_texts
from vlp.cli.options import ModelName

Format = Annotated[
    Literal["vlp", "transformers", "open_clip", "onnx"], Option(help="The library that will load the model.")
]
Phrase = Annotated[
    list[str] | None,
    Option(help="A class to fix in a detector's ONNX file. Can be repeated. [default: the model's own classes]"),
]
Phrases = Annotated[Path | None, Option(help="A text file with one such class a line.")]
OpenText = Annotated[
    bool, Option("--open-text", help="Keep the text encoder in the ONNX file of a detector that has its own classes.")
]


def export(
    model: ModelName,
    out: Annotated[Path, Argument(metavar="OUT", help="A new or empty folder.")],
    format: Format = "transformers",
    phrase: Phrase = None,
    phrases: Phrases = None,
    open_text: OpenText = False,
) -> None:
    """Export a model to transformers, open_clip or ONNX.

    It also writes a model card, and checks that the exported model gives the same outputs.
    """
    out, fixed = output_folder(out), _fixed_phrases(phrase, phrases)
    from vlp.hub import exporting
    from vlp.hub.loading import load_module

    module = load_module(model)
    with writing_new_folder(out) as scratch:
        exported = exporting.export(module, scratch, format, phrases=fixed, open_text=open_text)
    message = f"Wrote {out}."
    if format != "vlp":
        how = f"as {' and '.join(exported.classes)}" if exported.classes else f"in {format}"
        message += f" It loads {how}, with the same outputs."
    if count := len(exported.fixed_classes):
        message += f" It finds {count:,} fixed class{'es' if count > 1 else ''}, and has no text encoder."
    print(message, *exported.notes, sep="\n")


def push(
    model: ModelName,
    repository: Annotated[str, Argument(metavar="REPO", help="OWNER/NAME on the Hugging Face Hub.")],
    format: Format = "vlp",
    private: Annotated[
        bool, Option("--private", help="Create a private repository. An existing public one is refused.")
    ] = False,
    phrase: Phrase = None,
    phrases: Phrases = None,
    open_text: OpenText = False,
) -> None:
    """Upload a model to the Hugging Face Hub.

    It also uploads a model card. The token comes from `hf auth login` or $HF_TOKEN.
    """
    fixed = _fixed_phrases(phrase, phrases)
    from vlp.hub.loading import load_module
    from vlp.hub.push import push as push_module

    print(f"Pushed to {push_module(load_module(model), repository, format, private, None, fixed, open_text)}")


def _fixed_phrases(typed: list[str] | None, file: Path | None) -> list[str] | None:
    return distinct_texts(typed, file) if typed or file else None
