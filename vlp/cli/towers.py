"""`vlp towers` and `vlp draw`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from data_pipelines.errors import InputError
from vlp.cli.inputs import image_files, readable
from vlp.cli.options import AsJson, ImageNames, ModelName

_MAX_SHEET_IMAGES = 200


def towers(
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="List only these towers.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the image encoders for model.image=NAME.

    It gives each one's parameters, FLOPs and speed on this machine.
    """
    from vlp.config.recipe_files import named_tower, named_towers

    for name in names or ():
        named_tower(name)
    from vlp.train.profiling.tower_costs import tower_cost

    if not as_json:
        print("Tower           Pixels  Parameters  GFLOP an image  Images a second")
    for cost in map(tower_cost, names or named_towers()):
        name, size, parameters, gflops, speed = cost
        row = f"{name:<16}{size:>6}{parameters / 1e6:>11.1f}M{gflops:>16.2f}{speed:>17,.1f}"
        print(json.dumps(cost._asdict()) if as_json else row, flush=True)


def draw(
    model: ModelName,
    images: ImageNames,
    sheet: Annotated[Path, Option(help="The .png, .jpg or .html file to write.")],
) -> None:
    """Draw a vision transformer's attention maps.

    For an MAE, it also draws the reconstruction of the masked patches.
    """
    from data_pipelines.tools.contact_sheet import sheet_path, write_sheet

    if len(files := list(image_files(images))) > _MAX_SHEET_IMAGES:
        raise InputError(f"A sheet takes at most {_MAX_SHEET_IMAGES} images, and these are {len(files):,}.")
    sheet = sheet_path(sheet, files)
    from data_pipelines.images.input_batches import for_each
    from vlp import load
    from vlp.modeling.attention_maps import drawable_tower, pictures

    module = load(model).module
    drawable_tower(module)
    results = for_each(files, module.preprocess, lambda pixels, _: pictures(module, pixels))
    cells = []
    try:
        for number, drawn in readable(files, results, "Drawing"):
            cells += [(image, f"{Path(files[number]).name}: {name}") for name, image in drawn.items()]
    finally:  # Those that could be read are drawn.
        if cells:
            write_sheet(sheet, cells)
            print(f"Wrote {sheet}.")
