"""Records how a resumed run's recipe differs from that of its earlier launches."""

from typing import Any

from vlp import ranks
from vlp.config.recipe import load_recipe
from vlp.config.recipe_files import flattened, without_secrets
from vlp.config.run_folder import RunFolder
from vlp.config.schema import Recipe
from vlp.config.trainer_state import TrainerState
from vlp.config.validation import checked
from vlp.hub.privacy import public_tree
from vlp.train.logs.reporting import say
from vlp.train.optim.optimiser import schedule_jump

_TRAINING_KEYS = (
    "loss.",
    "optim.",
    "data.augment.",
    "data.generated_captions",
    "train.steps",
    "train.reduced.",
    "train.precision",
    "train.sync_",
)


def trained_recipe(folder: RunFolder, given: Recipe, state: TrainerState) -> Recipe:
    """The recipe that describes the run, which is also put in `state`. All ranks must call this.

    It is the given one, unless the run is finished: then only the evaluations and the choice of result can change.
    """
    recipe = given
    earlier = ranks.on_first(lambda: _earlier_recipe(folder, state))
    if earlier and state.step == given.train.steps:
        recipe = _finished(earlier, given)
        if ignored := [key for key in _changes(recipe, given) if key.startswith(_TRAINING_KEYS)]:
            trained_with = flattened(_stored(recipe))
            say(
                f"Warning: the run is finished, so nothing is trained and {', '.join(ignored)} will not change. It "
                f"was trained with {', '.join(f'{key}={trained_with.get(key)}' for key in ignored)}. To train with "
                "other settings, set another `out`, or raise train.steps."
            )
        if recipe.train.steps != state.step:
            ending = f"Ended after step {state.step:,} of {recipe.train.steps:,}."
            state.changes = list(dict.fromkeys([*state.changes, ending]))
    if earlier:
        if jump := schedule_jump(earlier, recipe, state.step):
            say(f"Warning: {jump}")
        for key, change in _changes(earlier, recipe).items():
            say(f"Changed since the last launch: {key}{'' if key == 'data.train' else f' {change}'}")
        state.changes += [
            f"After step {state.step:,}: {key} {change}."
            for key, change in _changes(earlier, recipe, public=True).items()
            if key.startswith(_TRAINING_KEYS)
        ]
    state.recipe = _stored(recipe)
    return recipe


def _earlier_recipe(folder: RunFolder, state: TrainerState) -> Recipe | None:
    if state.recipe:
        return checked(Recipe, state.recipe)
    # recipe.yaml stands in for a checkpoint without one. It may since have been edited, so it comes second.
    return load_recipe(str(folder.recipe)) if state.step and folder.recipe.exists() else None


def _finished(earlier: Recipe, given: Recipe) -> Recipe:
    """The recipe of a finished run: the earlier one, with the given paths, evaluations and choice of result."""
    sections = {
        "data": earlier.data.model_copy(update={"train": given.data.train}),  # The same data, wherever it is now.
        "train": earlier.train.model_copy(update={"eval_every": given.train.eval_every}),
    }
    return earlier.model_copy(update={"out": given.out, "result": given.result, "eval": given.eval, **sections})


def _changes(earlier: Recipe, later: Recipe, public: bool = False) -> dict[str, str]:
    before, after = (
        flattened(public_tree(_stored(recipe)) if public else _stored(recipe)) for recipe in (earlier, later)
    )
    return {
        key: f"was {before.get(key)}, is {after.get(key)}"
        for key in before | after
        if key != "out" and before.get(key) != after.get(key) and {} not in (before.get(key), after.get(key))
    }


def _stored(recipe: Recipe) -> dict[str, Any]:
    return without_secrets(recipe.model_dump(mode="json"))
