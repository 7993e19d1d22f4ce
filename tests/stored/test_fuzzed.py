"""A damaged file of a run gives a result or an InputError. $FUZZ_INPUTS runs more."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest
import yaml

import vlp
from tests.support.caps import capped
from tests.support.mutations import damaged
from vlp.cli.report import report
from vlp.train.recipe import load_recipe

INPUTS = int(os.environ.get("FUZZ_INPUTS", 60))
PARSERS = {
    ".yaml": yaml.safe_load,
    ".json": json.loads,
    ".jsonl": lambda text: list(map(json.loads, text.splitlines())),
}
READERS = {
    "run/recipe.yaml": lambda: load_recipe("run/recipe.yaml"),
    "run/metrics.jsonl": lambda: report([Path("run")]),
    "run/checkpoints/step-00000002/trainer.json": lambda: report([Path("run")]),
    "deit/vlp.json": lambda: vlp.load("deit"),
}


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("first"), tmp_path / "copy"))
    whole, read = PARSERS[Path(name).suffix](Path(name).read_text()), READERS[name]
    read()
    for number in range(INPUTS):
        Path(name).write_bytes(damaged(name, whole, Random(number)))
        with capped(), suppress(vlp.InputError):
            read()
