"""Loads the model that a name stands for: a run or model folder or its URL, a Hub or open_clip name, or a file."""

from pathlib import Path

from data_pipelines.errors import InputError, explained
from data_pipelines.files import user_path
from vlp.config.run_folder import RunFolder
from vlp.config.trainer_state import STATE_NAME
from vlp.hub import open_clip_files
from vlp.hub.checkpoints.remote import find_model, is_url, local_model
from vlp.hub.checkpoints.torch_files import read_torch_file
from vlp.hub.download import HUB_NAME, download_model, is_image_encoder, is_transformers
from vlp.hub.folder import CONFIG_NAME, read_model
from vlp.hub.transformers import files, reading
from vlp.modeling.family import family_of
from vlp.modeling.module import TrainingModule
from vlp.registry import FAMILIES


def load_module(name: str) -> TrainingModule:
    if is_url(name):
        try:
            with local_model(find_model(name), beside=[STATE_NAME]) as copy:
                return _read_ours(copy)
        except OSError as error:
            raise InputError(explained(error)) from error
    plain = name.removeprefix("local-dir:").removeprefix("hf-hub:")
    path = user_path(plain)
    only_open_clip = plain != name  # The two prefixes are open_clip's.
    if path.is_file():
        return _read_file(name, path, None)
    file, _, key = plain.rpartition("#")
    if file and not path.exists() and user_path(file).is_file():
        return _read_file(name, user_path(file), key)
    if not path.exists() and name.startswith("timm:"):
        return read_as_image_encoder(None, name)
    if not path.exists() and ":" in plain:
        return open_clip_files.read_named(*plain.split(":", 1))
    if not path.exists():
        # A mistake in `runs/demo` is not worth asking the Hub about.
        if not HUB_NAME.fullmatch(plain) or (path.parent.is_dir() and path.parent.name == "runs"):
            raise InputError(f"{name}: no such folder. A Hub name is OWNER/MODEL; an open_clip one is ViT-B-32:TAG.")
        path = download_model(plain, only_open_clip)
    run = RunFolder(path)
    if run.model.is_dir() and run.checkpoints() and not (run.model / CONFIG_NAME).exists():
        raise InputError(
            f"{run.model} lacks {CONFIG_NAME}. Move that folder aside, and run the training command again."
        )
    for folder in (path, run.model, *reversed(run.checkpoints())):
        if (folder / CONFIG_NAME).exists() and not only_open_clip:
            return _read_ours(folder)
    if (path / open_clip_files.CONFIG_NAME).exists() and (only_open_clip or not is_transformers(path)):
        return open_clip_files.read_folder(path)
    if is_image_encoder(path) and not is_transformers(path):
        return read_as_image_encoder(path, plain)
    if (path / files.CONFIG_NAME).exists():
        return reading.read(path, name)
    names = f"{CONFIG_NAME}, {files.CONFIG_NAME} or {open_clip_files.CONFIG_NAME}"
    raise InputError(f"{name} is not a model folder or a run folder with a checkpoint: it has no {names}.")


def _read_file(name: str, file: Path, key: str | None) -> TrainingModule:
    if file.suffix.partition("?")[0] in (".pth", ".pt"):  # wget keeps a link's `?download=1`.
        contents, _ = read_torch_file(file)
        for reader in (reader for family in FAMILIES.all().values() for reader in family.checkpoint_readers):
            if (module := reader(file, contents, key)) is not None:
                return module
    raise InputError(
        f"{name} is a file. Name a model's folder, a .pth of MDETR or, for an open_clip checkpoint, ViT-B-32:{name}."
    )


def read_as_image_encoder(folder: Path | None, name: str) -> TrainingModule:
    reader = next(filter(None, (family.image_encoder_reader for family in FAMILIES.all().values())))
    return reader(folder, name)


def _read_ours(folder: Path) -> TrainingModule:
    module = read_model(folder)
    trained = bool(module.provenance) or (folder / STATE_NAME).exists()
    family_of(module.settings).after_loading(module, folder / CONFIG_NAME, trained)
    return module
