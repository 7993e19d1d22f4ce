import re

import pytest
import yaml

from data_pipelines.errors import InputError
from tests.support import image_runs, runs
from vlp.config.recipe import load_recipe, to_yaml
from vlp.config.recipe_files import LAUNCH_FOLDER, flattened, shipped_recipes
from vlp.config.schema import Recipe
from vlp.config.validation import all_keys

FORMER = yaml.safe_load((LAUNCH_FOLDER / "former_values.yaml").read_text())


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_printed_recipe_loads_as_the_shipped_one_and_fits_a_short_run(vlp, tmp_path, name):
    (tmp_path / "copy.yaml").write_text(vlp("recipes", name))
    towers = runs.WITHOUT_HUB.get(name, ())
    assert load_recipe(str(tmp_path / "copy.yaml"), towers) == load_recipe(name, towers)
    assert load_recipe(name, ["train.steps=3", *towers]).warmup_steps < 3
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
    manual, keys = (runs.ROOT / "docs/recipes.md").read_text(), set(all_keys(Recipe))
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert [key for key in leaves if not re.search(rf"[`.]{key.rpartition('.')[2]}`", manual)] == []


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("lxmert", {"optim.warmup": 0.05, "optim.betas": [0.9, 0.999]}),
        ("vl-bert", {"optim.weight_decay": 1e-4, "warmup_steps": 16_000, "optim.clip_norm": 10}),
        ("data2vec", {"optim.warmup": 10 / 800, "model.image.layer_scale": 1e-4}),
        ("vinvl", {"optim.lr": 5e-5, "train.steps": 2_000_000, "warmup_steps": 0, "optim.clip_norm": 10}),
        ("transvg", {"optim.clip_norm": 0}),
        ("reftr", {"optim.clip_norm": 0.1}),
        ("vilbert", {"optim.betas": [0.9, 0.999]}),
        ("unified-vlp", {"optim.betas": [0.9, 0.999]}),
    ],
)
def test_a_recipe_has_the_values_of_its_authors_code(name, published):
    recipe = load_recipe(name)
    values = flattened(recipe.model_dump(mode="json")) | {"warmup_steps": recipe.warmup_steps}
    assert {key: values[key] for key in published} == published


def test_a_run_from_before_its_recipe_was_corrected_resumes_as_it_started(tmp_path, capsys):
    run = image_runs.train(tmp_path / "run", "data2vec", "model.image.layer_scale=null")
    image_runs.train(run, "data2vec", "train.steps=6")
    assert "keeps model.image.layer_scale=null." in capsys.readouterr().err
    assert runs.column(run, "step") == [1, 2, 3, 4, 5, 6]
    assert image_runs.recipe("data2vec", f"out={tmp_path / 'new'}").model.image.layer_scale == 1e-4


def test_former_values_hold_through_a_base_and_yield_to_the_user(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"base: vinvl\nout: {tmp_path}\ndata: {{train: shards}}")
    former = load_recipe("vinvl", ["train.steps=1000000", "optim={lr: 0.0001, warmup: 0.1, eps: 0.000001}"])
    (tmp_path / "recipe.yaml").write_text(to_yaml(former))
    assert load_recipe(str(tmp_path / "mine.yaml")).train.steps == 2_000_000  # It never saved, so it starts anew.
    (tmp_path / "checkpoints/step-00001000").mkdir(parents=True)
    resumed = load_recipe(str(tmp_path / "mine.yaml"), ["optim.lr=0.00002"])
    assert (resumed.train.steps, resumed.optim) == (1_000_000, former.optim.model_copy(update={"lr": 2e-5}))


@pytest.mark.parametrize("name", FORMER)
def test_every_former_value_comes_back_by_name_and_as_the_base_of_a_dict(tmp_path, name):
    keys = {"out": str(tmp_path), "data.train": "shards"}
    started = load_recipe(name, keys | FORMER[name])
    assert started != load_recipe(name, keys)
    (tmp_path / "recipe.yaml").write_text(to_yaml(started))
    (tmp_path / "checkpoints/step-00000001").mkdir(parents=True)
    assert load_recipe(name, keys) == load_recipe({"base": name}, keys) == started
