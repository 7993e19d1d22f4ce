"""What earlier releases stored must open, and mean what it did."""

import json
import shutil
from pathlib import Path

import pytest

import vlp as library
from tests.stored.make import ASKED, TEXTS, described
from tests.support import runs
from tests.support.counted_storage import counted_http
from tests.support.files import entries


@pytest.fixture(params=[file.parent.name for file in sorted(Path(__file__).parent.glob("*/meant.json"))] or ["none"])
def meant(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "copy"))
    return json.loads(Path("meant.json").read_text())


def without_new_fields(now, stored):
    """A field that a later release added must be empty. A named tuple, such as a box, is stored as a list."""
    are_lists = isinstance(now, list) and isinstance(stored, list)
    if are_lists and all(item is None or item is False for item in now[len(stored) :]):
        return list(map(without_new_fields, now, stored))
    if not (isinstance(now, dict) and isinstance(stored, dict)):
        return now
    return {key: without_new_fields(value, stored.get(key)) for key, value in now.items() if key in stored or value}


def test_shards(meant):
    for name, sample in meant["samples"].items():
        assert without_new_fields(described(entries(name)[0]), sample) == sample


def test_model_folders(meant):
    for name, outputs in meant["outputs"].items():
        assert ASKED[name](library.load(name)) == pytest.approx(outputs, rel=1e-3, abs=1e-4), name


def test_a_checkpoint_resumes_from_its_own_recipe(meant, capsys):
    runs.train("run", recipe="run/recipe.yaml")
    assert "Resuming from step 2" in capsys.readouterr().err
    assert runs.column("run", "loss") == pytest.approx(meant["losses"], rel=1e-4)


def test_embeddings(meant, vlp):
    found = vlp("search", "vectors.parquet", "--model", "run", "--text", TEXTS[0], "--json").splitlines()
    assert [json.loads(line)["score"] for line in found] == pytest.approx(meant["cosines"], abs=1e-4)


def test_an_index_list_from_a_disk_and_from_a_server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    folder = Path(__file__).with_name("second") / "indexed"
    with counted_http(folder) as (url, log):
        for data in (folder, url):
            assert [sample.captions for sample in entries(data)] == [("0 0",), ("0 1",)]
        assert any(request.name.endswith(".idx") for request in log)
