"""Every command that writes: it deletes or replaces only what it wrote."""

import os
import shutil
from collections import Counter
from contextlib import chdir, suppress
from itertools import count
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState
from hypothesis import example, given, settings
from hypothesis import strategies as st

import vlp as library
from data_pipelines.shards.locate import UNFINISHED_NAME
from tests.support import foreign, image_runs, runs
from tests.support.files import jpeg, pairs, write_files
from vlp.cli import main

TRAIN = f"train {runs.TINY} train.steps=2 train.save_every=1 train.keep_checkpoints=1 train.batch_size=4"
COMMANDS = {
    "pack": "pack {photos} out --shard-size 3",
    "filter": "filter {photos} out --shard-size 3",
    "label": "label {grounding} {photos} out --phrase cup --threshold 0",
    "regions": "regions {detector} {photos} out --count 2 --size 32",
    "inspect": "inspect {photos} --sheet out/sheet.jpg",
    "inspect-html": "inspect {photos} --sheet out/sheet.html",
    "draw": "draw {tower} {photos}/00000.jpg --sheet out/sheet.png",
    "ground": "ground {grounding} {photos}/00000.jpg --phrase cup --draw out",
    "embed": "embed {run} {photos} out/vectors.parquet",
    "eval": "eval {run} retrieval {photos} --report out/report.html",
    "report": "report {run} --out out/report.html",
    "export": "export {run} out --format vlp",
    "train": f"{TRAIN} result.keep=best eval.pairs.task=retrieval eval.pairs.data={{photos}} out=out",
}
USUAL_NAMES = ["out", "out/notes.txt", "out/.gitkeep", "out/.download.partial", "out/shard-000007.tar", "out.bak"]
CONTENTS = [b"mine", jpeg(), b"<!doctype html><title>Mine</title>", b'{"step": 1, "loss": 2.5}\n', b"seed: 1\n"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, tiny_run, grounding_run):
    folder = tmp_path_factory.mktemp("inputs")
    foreign.save_detr(folder / "detr")
    return {
        "photos": write_files(folder / "photos", pairs(range(4))),
        "run": tiny_run,
        "grounding": grounding_run,
        "tower": image_runs.train(folder / "mae", "mae"),
        "detector": folder / "detr",
    }


def typed(name, inputs):
    return COMMANDS[name].format(**inputs).split()


def status_in(folder, arguments):
    folder.mkdir(exist_ok=True)
    with chdir(folder), pytest.raises(SystemExit) as stop:
        main(arguments)
    AcceleratorState._reset_state(reset_partial_state=True)
    return stop.value.code


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stop_halfway(out):
    """Leaves what a kill would have."""
    if (out / "checkpoints").exists():
        shutil.rmtree(out / "model")
    elif (out / "sizes.json").exists():
        for name in os.listdir(out):
            if not name.startswith("shard-000000"):
                (out / name).unlink()
        (out / UNFINISHED_NAME).touch()


def plant(folder, name, content):
    """Where nothing lies yet, or in the place of one of the output's top files. Says whether it could."""
    path = folder / name
    with suppress(OSError):
        if not path.exists() or (path.parent.name == "out" and not path.name.startswith(".")):
            write_files(folder, {name: content})
            return True
    return False


@pytest.mark.parametrize("name", COMMANDS)
def test_foreign_files_in_and_around_an_output_are_never_changed(name, inputs, tmp_path):
    arguments, clean, numbers, statuses = typed(name, inputs), tmp_path / "clean", count(), Counter()
    assert status_in(clean, arguments) == 0
    written = sorted(path.relative_to(clean).as_posix() for path in clean.rglob("*"))
    near = ["{}", "{}/mine.jpg", "{}-replaced", "{}-replaced/mine.jpg", "{}.partial", "{}.idx"]
    places = st.sampled_from(USUAL_NAMES) | st.builds(str.format, st.sampled_from(near), st.sampled_from(written))
    plantings = st.dictionaries(places, st.sampled_from(CONTENTS), min_size=1, max_size=3)

    @settings(max_examples=25 if name in ("train", "pack") else 8)
    @given(earlier=st.sampled_from(["none", "finished", "stopped"]), planted=plantings)
    @example(earlier="none", planted={"out.bak": b"mine"})
    @example(earlier="none", planted={"out": b"mine"})
    @example(earlier="none", planted={name: jpeg() for name in written if (clean / name).is_file()})
    @example(earlier="finished", planted={f"{name}/mine.jpg": jpeg() for name in written})
    @example(earlier="stopped", planted=dict.fromkeys(USUAL_NAMES, b"mine"))
    def attempt(earlier, planted):
        folder = tmp_path / str(next(numbers))
        if earlier != "none":
            shutil.copytree(clean, folder)
        if earlier == "stopped":
            stop_halfway(folder / "out")
        planted = {name: content for name, content in planted.items() if plant(folder, name, content)}
        statuses[status_in(folder, arguments)] += 1
        assert planted.items() <= files_in(folder).items()

    attempt()
    assert set(statuses) == {0, 2}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_may_be_run_again_but_not_on_a_url(name, inputs, tmp_path, capsys):
    arguments = typed(name, inputs)
    assert [status_in(tmp_path, arguments) for _ in range(2)] == [0, 2 if name == "export" else 0]
    # A run and shards may go to a bucket, but not over HTTP.
    bucket = "http://127.0.0.1" if name in ("train", "pack", "filter", "label", "regions") else "s3://bucket"
    to_url = [word.replace("out=out", f"out={bucket}/out") for word in arguments]
    to_url = [f"{bucket}/{word}" if Path(word).parts[0] == "out" else word for word in to_url]
    assert status_in(tmp_path, to_url) == 2
    assert f"{bucket}/out" in capsys.readouterr().err and os.listdir(tmp_path) == ["out"]


def test_an_input_is_never_an_output(vlp, tiny_run, tmp_path):
    photos, run = write_files(tmp_path / "z/best", pairs(range(4))), shutil.copytree(tiny_run, tmp_path / "run")
    shutil.copytree(tiny_run / "model", tmp_path / "y/best")
    vlp("pack", photos, tmp_path / "shards")
    before = files_in(tmp_path)
    best = *TRAIN.split(), "result.keep=best", "eval.pairs={task: retrieval, data: 'scenes:test:70'}"
    for arguments in (
        (*best, f"data.train={photos}", f"out={tmp_path / 'z'}"),
        (*best, f"init={tmp_path / 'y/best'}", f"out={tmp_path / 'y'}"),
        ("inspect", photos, "--sheet", photos / "00001.jpg"),
        ("eval", run, "retrieval", photos, "--report", run / "report.html"),
        ("pack", tmp_path / "shards", tmp_path / "shards"),
    ):
        assert "Delete" not in vlp(*arguments, status=2)
    assert before.items() <= files_in(tmp_path).items()


def test_a_folder_named_best_is_left_alone_by_a_run_that_keeps_its_last_step(tmp_path):
    runs.train(write_files(tmp_path, {"best/cat.jpg": jpeg()}))
    assert files_in(tmp_path / "best") == {"cat.jpg": jpeg()}


def test_an_old_checkpoint_with_a_users_file_is_spared(tmp_path, capsys):
    run = runs.train(tmp_path, "train.keep_checkpoints=1")
    write_files(run, {"checkpoints/step-00000004/notes.txt": "mine", "model/notes.txt": "mine too"})
    runs.train(run, "train.keep_checkpoints=1", "train.steps=8")
    assert sorted(os.listdir(run / "checkpoints")) == ["step-00000004", "step-00000008"]
    assert capsys.readouterr().err.count("step-00000004 was not deleted") == 1
    assert (run / "model-step-4/notes.txt").read_text() == "mine too"


def test_saving_a_model_replaces_only_a_model(tiny_run, tmp_path):
    model = library.load(tiny_run)
    model.save_pretrained(tmp_path / "model")
    write_files(tmp_path, {"model/tokenizer/notes.txt": "mine", "other/model.safetensors": "mine"})
    model.save_pretrained(tmp_path / "model")
    assert (tmp_path / "model/tokenizer/notes.txt").read_text() == "mine"
    for folder, cause in ((tmp_path / "other", "holds other files"), ("s3://bucket/model", "is a URL")):
        with pytest.raises(library.InputError, match=cause):
            model.save_pretrained(folder)
    assert files_in(tmp_path / "other") == {"model.safetensors": b"mine"}
