"""Decides whether a run folder holds the start of this same run, and readies it for more."""

from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.files import atomic, remove, remove_partial
from data_pipelines.storage.urls import shown
from data_pipelines.stream import Stream
from vlp import ranks
from vlp.train.checkpoint import TrainerState, is_whole, read_state
from vlp.train.fitting import fitted_keys
from vlp.train.recipe import load_recipe, to_yaml
from vlp.train.recipe_files import flattened, read_tree
from vlp.train.reporting import say
from vlp.train.run_folder import RunFolder
from vlp.train.settings import Recipe


def run_identity(recipe: Recipe, stream: Stream) -> dict[str, Any]:
    """What cannot change within a run. Data is known by its contents, so it may move."""
    fused = "fusion" in type(recipe.model).model_fields
    fitted: Any = fitted_keys(recipe.model) | (
        {"image": True, "preprocess": {"mean", "std", "resize", "patch_size"} if fused else {"mean", "std"}}
        if recipe.init_image
        else {}
    )
    origin = {"init": recipe.init} if recipe.init else {"model": recipe.model.model_dump(mode="json", exclude=fitted)}
    data = [
        f"{sum(collection.counts):,} samples (fingerprint {collection.fingerprint:016x}) of weight {source.weight}"
        for collection, source in zip(stream.collections, recipe.data.sources, strict=True)
    ]
    fixed: dict[str, Any] = {
        "init_image": recipe.init_image,
        "seed": recipe.seed,
        "train.batch_size": recipe.train.batch_size,
    }
    fixed |= {"optim.name": recipe.optim.name, "optim.ema": bool(recipe.optim.ema)}
    fixed["locked towers"] = [tower for tower in ("image", "text") if not getattr(recipe.optim, f"{tower}_lr_scale")]
    fixed |= {"optim.trained_layers": recipe.optim.trained_layers, "tune": recipe.tune.model_dump()}
    return flattened({**origin, **fixed, "data.train": data})


def find_start(folder: RunFolder, recipe: Recipe, stream: Stream) -> tuple[Path | None, TrainerState]:
    """The newest checkpoint and its state, or a fresh state."""
    identity = run_identity(recipe, stream)
    ranks.on_first(lambda: _check_folder(folder))
    checkpoint = next(reversed(folder.checkpoints()), None)
    if len(set(ranks.collect(checkpoint and checkpoint.name))) > 1:
        raise InputError(f"The ranks see different checkpoints in {folder.path}. It must be on a shared file system.")
    if checkpoint is None:
        return None, TrainerState(identity)
    state = read_state(checkpoint)
    # Only keys that the checkpoint knows: a later release may have more.
    changed = [
        f"  {key}: was {was}, is {identity.get(key)}" for key, was in state.identity.items() if identity.get(key) != was
    ]
    if "init" in identity and "init" not in state.identity:
        changed = [f"  init: was None, is {identity['init']}"]
    if changed:
        raise InputError(
            "\n".join([f"{folder.path} holds a different run:", *changed, "Undo these changes, or set another `out`."])
        )
    if state.step > recipe.train.steps:
        raise InputError(f"{folder.path} is already at step {state.step}, past train.steps={recipe.train.steps}.")
    return checkpoint, state


def ready_folder(folder: RunFolder, recipe: Recipe, step: int) -> None:
    """For a run that goes on after `step`. The first rank calls this, holding the lock."""
    with folder.writing(folder.path):
        folder.checkpoint_folder.mkdir(exist_ok=True)
        remove_partial(folder.path)
        if not step:  # It is of a launch that never saved, perhaps of another recipe.
            remove(folder.best)
            remove(folder.report)
        remove_partial(folder.checkpoint_folder)
        if step == recipe.train.steps and folder.recipe.exists():  # Only these can still change the result.
            recipe = load_recipe(str(folder.recipe)).model_copy(update={"result": recipe.result, "eval": recipe.eval})
        if step < recipe.train.steps and folder.model.exists():  # Or `vlp.load` would prefer it to later checkpoints.
            say(f"Moved the earlier result to {_moved_aside(folder.model, f'model-step-{step}')}.")
        if step and folder.recipe.exists():
            before, now = flattened(read_tree(folder.recipe)), flattened(recipe.model_dump(mode="json"))
            for key in (key for key in before if key != "out" and before[key] not in (now.get(key), {})):
                change = f" was {shown(str(before[key]))}, is {shown(str(now.get(key)))}"
                say(f"Changed since the last launch: {key}{change * (key != 'data.train')}")
        with atomic(folder.recipe) as scratch:
            scratch.write_text(to_yaml(recipe), encoding="utf-8")


def _check_folder(folder: RunFolder) -> None:
    checkpoints = folder.checkpoints()
    newest_whole = next((path for path in reversed(checkpoints) if is_whole(path)), None)
    if newest_whole:
        for damaged in checkpoints[checkpoints.index(newest_whole) + 1 :]:
            say(
                f"Warning: {damaged.name} is not whole. Moved it to {_moved_aside(damaged, f'damaged-{damaged.name}')}."
            )
    elif checkpoints:
        raise InputError(f"No checkpoint in {folder.checkpoint_folder} is whole. Restore one, or set another `out`.")
    else:
        # A launch that never saved has left these three, and they may go.
        others = [] if folder.checkpoint_folder.exists() else [folder.recipe, folder.metrics, folder.report]
        for path in (folder.model, *others):
            if path.exists():
                raise InputError(f"{path} exists, with no checkpoint to resume from. Move it, or set another `out`.")


def _moved_aside(path: Path, name: str) -> Path:
    remove(path.with_name(name))
    return path.rename(path.with_name(name))
