import re

import pytest

from data_pipelines.errors import InputError
from tests.support import runs
from vlp.train.recipe import _keys, load_recipe
from vlp.train.recipe_files import shipped_recipes
from vlp.train.settings import Recipe


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_printed_recipe_loads_as_the_shipped_one_and_fits_a_short_run(vlp, tmp_path, name):
    (tmp_path / "copy.yaml").write_text(vlp("recipes", name))
    assert load_recipe(str(tmp_path / "copy.yaml")) == load_recipe(name)
    assert load_recipe(name, ["train.steps=3"]).warmup_steps < 3
    assert name in vlp("recipes")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "Unknown key train.step. Did you mean train.steps?"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("model.image.widht=8", "Did you mean model.image.width?"),
        ("train.steps=many", "train.steps: Input should be a valid integer"),
        ("train.precision=fp64", "train.precision: Input should be 'auto'"),
        ("optim.warmup=500", "optim.warmup is 500 steps, longer than the run"),
        ("optim.lr=.nan", "optim.lr"),
        ("model.text.heads=4", "width 15 is not a multiple of heads 4"),
        ("--steps", "Expected key=value"),
        ("version=2", "Upgrade vlp"),
    ],
)
def test_a_mistake_names_its_key(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        runs.tiny(override)


def test_values_are_read_as_users_type_them():
    recipe = runs.tiny("optim.lr=1e-4", "out=007", "data.train={a,b}/{00..09}.tar", "train.steps=10_000")
    assert (recipe.optim.lr, recipe.out, recipe.data.train, recipe.train.steps) == (
        1e-4,
        "007",
        "{a,b}/{00..09}.tar",
        10**4,
    )
    sources = runs.tiny("data.train=[a, {path: b, weight: 3}]").data.sources
    assert [(source.path, source.weight) for source in sources] == [("a", 1), ("b", 3)]


def test_a_recipe_cannot_run_code(tmp_path):
    (tmp_path / "r.yaml").write_text("seed: !!python/object/apply:os.getpid []")
    with pytest.raises(InputError, match="not valid YAML"):
        load_recipe(str(tmp_path / "r.yaml"))


def test_the_manual_lists_every_key():
    manual, keys = (runs.ROOT / "docs/recipes.md").read_text(), set(_keys(Recipe))
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert [key for key in leaves if not re.search(rf"[`.]{key.rpartition('.')[2]}`", manual)] == []
