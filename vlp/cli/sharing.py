"""`vlp export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from data_pipelines.errors import InputError
from vlp.cli.options import ModelName


def export(
    model: ModelName,
    out: Annotated[Path, Argument(metavar="OUT", help="A new or empty folder.")],
    format: Annotated[Literal["transformers"], Option(help="The library that is to load it.")] = "transformers",
) -> None:
    """Write a ViLT for transformers, and check that it gives the same numbers there."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} holds other files. Choose a new or empty folder.")
    from data_pipelines.files import atomic
    from vlp.hub import export_vilt
    from vlp.hub.fused_layouts import VILT_CLASSES
    from vlp.hub.loading import load_method
    from vlp.methods.fused import Fused

    if not isinstance(method := load_method(model).eval(), Fused):
        raise InputError(f"{model} is not a fused model, and only those can be exported.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic(out) as scratch:
        heads = export_vilt.write(method, scratch)
    print(f"Wrote {out}. It loads as {' and '.join(VILT_CLASSES[head] for head in heads)}, with the same outputs.")
    if left := [head for head in method.settings.predicts if head not in heads]:
        print(f"transformers has no place for the heads for {', '.join(left)}.")
