"""`vlp train`, `vlp recipes` and `vlp doctor`."""

import sys
from contextlib import redirect_stdout
from itertools import takewhile
from typing import Annotated

from typer import Argument, Exit

from vlp.cli.options import AsJson


def train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A shipped name (see `vlp recipes`) or a YAML file.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")] = None,
) -> None:
    """Train a model. Running the same command again resumes the run."""
    from vlp.train import entry
    from vlp.train.recipe import load_recipe

    entry.train(load_recipe(recipe, overrides or ()))


def recipes(name: Annotated[str | None, Argument(metavar="[NAME]", help="The recipe to print.")] = None) -> None:
    """List the shipped recipes, or print one in full to copy."""
    from vlp.train.recipe_files import find_recipe, shipped_recipes

    if name is None:
        paths = shipped_recipes()
        width = max(map(len, paths)) + 2
        for shipped, path in paths.items():
            print(f"{shipped:<{width}}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
        return
    from vlp.train.recipe import load_recipe, to_yaml

    full = to_yaml(load_recipe(name))
    lines = find_recipe(name).read_text(encoding="utf-8-sig").splitlines()
    print(*takewhile(lambda line: line.startswith("#"), lines), full, sep="\n", end="")


def doctor(as_json: AsJson = False) -> None:
    """Check that the ranks of this launch compute the gradient that one process would."""
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to standard output.
        from vlp.train import launch
        from vlp.train.doctor import diagnose

        accelerator = launch.start("auto")
        diagnosis = diagnose(accelerator)
        accelerator.end_training()
    verdict = "OK: the gradient equals" if diagnosis.healthy else "FAILED: the gradient differs from"
    figures = f"relative error {diagnosis.error:.1e}, limit {diagnosis.tolerance:.0e}"
    if accelerator.is_main_process:
        print(diagnosis.to_json() if as_json else f"{diagnosis.launch}\n{verdict} one process's ({figures}).")
    raise Exit(0 if diagnosis.healthy else 1)
