"""A program or a run from a release keeps working. `record.py` says how the records were made."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.released import record
from tests.support import runs
from vlp.config.recipe import load_recipe
from vlp.config.recipe_files import LAUNCH_FOLDER, flattened

FIRST = Path(__file__).with_name("first")
INTERFACE = json.loads((FIRST / "interface.json").read_text())
RECIPES = json.loads((FIRST / "recipes.json").read_text())


def test_commands_keep_their_flags_and_defaults():
    now = record.commands()
    for command, flags in INTERFACE["commands"].items():
        assert {flag: now[command].get(flag) for flag in flags} == flags, command
        assert not [flag for flag, facts in now[command].items() if facts["required"] and flag not in flags]


def test_functions_keep_their_parameters():
    now = record.signatures()
    for name, parameters in INTERFACE["signatures"].items():
        assert [entry[:2] for entry in now[name][: len(parameters)]] == [entry[:2] for entry in parameters], name
        for (_, _, default), (_, _, default_now) in zip(parameters, now[name], strict=False):
            # Every released call passes a required parameter, so it may gain a default.
            assert default_now == default or "_empty" in default, name
        assert all("_empty" not in default for _, _, default in now[name][len(parameters) :])


@pytest.mark.parametrize("model", INTERFACE["routes"])
def test_routes_keep_their_fields(model):
    now = record.routes(FIRST / "started" / model)
    for route, fields in INTERFACE["routes"][model].items():
        assert set(fields) <= set(now[route]), route


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_that_was_printed_in_full_still_means_what_its_name_does(tmp_path, name):
    """But for the values that have been corrected since, which former_values.yaml lists."""
    (file := tmp_path / f"{name}.yaml").write_text(RECIPES[name])
    printed, shipped = (flattened(load_recipe(source).model_dump(mode="json")) for source in (str(file), name))
    if printed["init"]:  # The loss is read once that model's family is known.
        printed = {key: value for key, value in printed.items() if key in shipped}
    same_result = {"train.micro_batch_size": None}  # Most shipped recipes have since gone over to `auto`.
    corrected = yaml.safe_load((LAUNCH_FOLDER / "former_values.yaml").read_text()).get(name, {})
    assert printed | same_result == shipped | corrected | same_result


@pytest.mark.parametrize("name", INTERFACE["metrics"])
def test_a_started_run_resumes_with_the_same_samples_losses_and_metric_names(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(shutil.copytree(FIRST / "started", tmp_path / "copy"))
    runs.train(name, recipe=f"{name}/recipe.yaml")
    log = capsys.readouterr().err
    assert "Resuming from step 2" in log and "Changed since" not in log
    for line, released in zip(runs.metrics(name)[-2:], INTERFACE["metrics"][name], strict=True):
        assert line.keys() >= released.keys()
        assert line["samples_digest"] == released.pop("samples_digest")
        norm = released.pop("grad_norm")
        assert line["grad_norm"] == pytest.approx(norm, rel=1e-3)
        expected = {key: value for key, value in released.items() if key not in runs.THROUGHPUT}
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-5, abs=1e-5)
