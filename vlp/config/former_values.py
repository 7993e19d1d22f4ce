"""A run resumes with the values that it started with, also where a later release has corrected its recipe."""

from pathlib import Path

import yaml

from data_pipelines.errors import InputError
from data_pipelines.files import user_path
from data_pipelines.storage.folders import read_whole
from data_pipelines.storage.urls import child, is_remote, shown
from vlp.config.recipe_files import LAUNCH_FOLDER, Tree, flattened, parse_yaml, read_tree, shipped_base, with_base
from vlp.config.run_folder import RunFolder, newest_checkpoints


def started_with(out: str) -> Tree:
    """The flattened recipe of the run that would resume in `out`. Empty if there is none."""
    try:
        if not any(newest_checkpoints(out)):
            return {}
        file = RunFolder(user_path(out)).recipe
        if not is_remote(out):
            return flattened(read_tree(file))
        tree = parse_yaml(read_whole(url := child(out, file.name)), shown(url))
        return flattened(with_base(tree, Path())) if isinstance(tree, dict) else {}
    except (InputError, OSError):  # The trainer says what is wrong with the folder.
        return {}


def former_values(recipe: Path | Tree, out: str) -> Tree:
    """Those values of the run in `out` that came from an earlier release of its shipped recipe."""
    former = yaml.safe_load((LAUNCH_FOLDER / "former_values.yaml").read_bytes()).get(shipped_base(recipe), {})
    started = started_with(out) if former else {}
    # A run that is older than a key behaved as its former value says.
    return {key: value for key, value in former.items() if started and started.get(key, value) == value}
