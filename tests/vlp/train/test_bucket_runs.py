"""Runs whose `out` is in a bucket, on moto's S3 server."""

import json
import os
from itertools import count
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vlp as library
from data_pipelines.errors import InputError
from data_pipelines.storage import buckets, retry
from tests.support import checkpoints, runs
from tests.support.two_ranks import FEW_WORDS, assert_same_run
from vlp.config.former_values import started_with
from vlp.train.checkpoints import lease
from vlp.train.checkpoints.resuming import started_identity

SMALL = FEW_WORDS, "train.steps=6", "train.keep_checkpoints=2", "optim.schedule=constant", "optim.ema=0.9"
BEST = "result.keep=best", "train.eval_every=2", "eval.pairs={task: retrieval, data: 'scenes:test:8'}"
DECISIVE = "model.safetensors", "vlp.json", "trainer.json"


@pytest.fixture(scope="module", autouse=True)
def s3():
    with checkpoints.bucket("runs") as system, mock.patch.object(retry, "_PATIENCE_SECONDS", 0):
        yield system


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    return runs.train(tmp_path_factory.mktemp("disk") / "run", *SMALL)


@pytest.fixture(scope="module")
def finished():
    return train("finished", "train.trackers=[tensorboard]")


def train(name, *keys, callbacks=()):
    runs.entry.train(runs.tiny(f"out=s3://runs/{name}", *SMALL, *keys), callbacks)
    return f"s3://runs/{name}"


def fetched(s3, url, tmp_path):
    s3.get(url, str(folder := tmp_path / url.rpartition("/")[2]), recursive=True)
    return folder


def test_a_run_in_a_bucket_is_the_run_on_a_disk(s3, finished, on_disk, tmp_path):
    copy = fetched(s3, finished, tmp_path)
    assert_same_run(copy, on_disk)
    assert sorted(path.name for path in copy.glob("checkpoints/step-*")) == ["step-00000004", "step-00000006"]
    states = (checkpoints.optimiser_state(run / "checkpoints/step-00000006") for run in (copy, on_disk))
    assert runs.largest_difference(*states) == 0
    events = EventAccumulator(str(copy / "tensorboard/vlp")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(runs.column(on_disk, "loss"))
    assert "from the weights in model/" in (copy / "report.html").read_text()
    assert started_identity(finished) == started_identity(str(on_disk)) != {}
    assert started_with(finished)["train.steps"] == 6 and started_with("s3://runs/none") == {}
    assert os.listdir(f"{os.environ['VLP_CACHE']}/scratch") == []


def test_commands_take_the_url_of_a_run_or_a_checkpoint(vlp, finished, on_disk, tmp_path):
    for inside in ("", "/checkpoints/step-00000004"):
        scores = [
            json.loads(vlp("eval", f"{run}{inside}", "retrieval", "scenes:test:8", "--json"))["metrics"]
            for run in (finished, on_disk)
        ]
        assert scores[0] == scores[1]
        assert (
            library.load(finished + inside).embed_texts("a").equal(library.load(f"{on_disk}{inside}").embed_texts("a"))
        )
        summary = json.loads(vlp("report", finished + inside, "--out", tmp_path / "a.html", "--json"))
        assert finished in summary.values()
    assert "s3://runs/none is not a model folder" in vlp(
        "eval", "s3://runs/none", "retrieval", "scenes:test:8", status=2
    )
    assert "s3://runs/none is not a run folder" in vlp(
        "report", "s3://runs/none", "--out", tmp_path / "a.html", status=2
    )


def test_fit_starts_from_a_url_averages_and_extends(s3, finished):
    keys = {"init": finished, "data.train": "scenes:train:96", "result.keep": "average", "train.save_every": 1}
    keys |= {"train.batch_size": 8, "train.log_every": 1, "data.workers": 0, "train.eval_every": 0}
    here = library.fit({}, keys | {"out": "s3://runs/fit", "train.steps": 2})
    assert here.folder == "s3://runs/fit" and [row["step"] for row in here.metrics if "loss" in row] == [1, 2]
    first, second = (library.load(f"{here.folder}/checkpoints/step-0000000{n}").module.state_dict() for n in (1, 2))
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    assert runs.largest_difference(here.model.module.state_dict(), mean) < 1e-6
    library.fit({}, keys | {"out": "s3://runs/fit", "train.steps": 3})
    assert library.load("s3://runs/fit/model-step-2").embed_texts("a").equal(here.model.embed_texts("a"))


def test_a_branch_starts_from_a_url(s3, finished, on_disk, tmp_path):
    branch = train("branch", f"train.branch_from={finished}/checkpoints/step-00000004")
    assert_same_run(fetched(s3, branch, tmp_path), on_disk)


def test_a_run_that_loses_its_bucket_at_any_write_finishes_alike(s3, tmp_path):
    """Each launch fails at the first kind of write, by verb and file, that none has failed at."""
    seen, is_down = set(), []

    def failing(function):
        def call(*arguments):
            url = next(argument for argument in arguments if isinstance(argument, str))
            kind = function.__name__, url.split("/")[4], url.rpartition("/")[2]
            if kind[1] in ("checkpoints", "best", "model") and kind[2] in DECISIVE and kind not in seen and not is_down:
                seen.add(kind)
                is_down.append(True)
            if is_down:
                raise InputError("The server is gone.")
            return function(*arguments)

        return call

    with mock.patch.multiple(
        buckets, **{name: failing(getattr(buckets, name)) for name in ("write", "upload", "delete")}
    ):
        for launches in count(1):
            is_down.clear()
            try:
                url = train("unlucky", *BEST)
                break
            except InputError as error:
                assert "The server is gone" in str(error) and launches < 20
    assert launches > 8
    copy, whole = fetched(s3, url, tmp_path), runs.train(tmp_path / "whole", *SMALL, *BEST)
    assert_same_run(copy, whole)
    assert (copy / "best/vlp.json").read_text() == (whole / "best/vlp.json").read_text()
    for folder in ("best", "model", "checkpoints"):
        files = [sum(path.is_file() for path in (run / folder).rglob("*")) for run in (copy, whole)]
        assert files[0] == files[1] + (folder == "checkpoints")  # The mark of a launch.


@pytest.mark.parametrize(
    "name", ["recipe.yaml", "metrics.jsonl", "model/mine.py", "checkpoints/step-00000002/vlp.json"]
)
def test_someone_elses_files_are_never_replaced(s3, name, tmp_path):
    s3.pipe(f"runs/{tmp_path.name}/{name}", b"mine")
    for _ in range(2):
        with pytest.raises(InputError, match=f"^s3://runs/{tmp_path.name}/{name[:5]}.* exists"):
            train(tmp_path.name)
    assert s3.cat(f"runs/{tmp_path.name}/{name}") == b"mine"


def test_a_checkpoint_with_an_added_file_is_kept_and_a_cut_one_set_aside(s3, on_disk, tmp_path, capsys):
    train("added", "train.steps=4")
    s3.pipe("runs/added/checkpoints/step-00000002/notes.txt", b"mine")
    s3.pipe(s3.glob("runs/added/checkpoints/step-00000004/optimizer/state-*")[0], b"cut")
    copy, log = fetched(s3, train("added"), tmp_path), " ".join(capsys.readouterr().err.split())
    assert "s3://runs/added/checkpoints/step-00000002 was not deleted" in log and "Resuming from step 2" in log
    assert (copy / "checkpoints/damaged-step-00000004/trainer.json").exists()
    assert_same_run(copy, on_disk)


def test_http_and_a_missing_bucket_are_refused_without_secrets():
    with pytest.raises(InputError, match="^https://127.0.0.1/run cannot be written over HTTP"):
        runs.entry.train(runs.tiny("out=https://me:secret@127.0.0.1/run?token=secret"))
    with pytest.raises(InputError, match="s3://absent/run: The bucket does not exist"):
        runs.entry.train(runs.tiny("out=s3://absent/run"))


def elsewhere(url, monkeypatch, job="none"):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", job)
    with mock.patch.object(lease, "_machine", lambda: os.urandom(4).hex()):
        return lease.Lease(url)


def test_a_lease_is_refused_while_it_is_renewed_and_taken_once_it_is_not(monkeypatch, capsys):
    monkeypatch.setenv("VLP_LEASE_SECONDS", "2")
    first = elsewhere("s3://runs/lease", monkeypatch)
    with pytest.raises(InputError, match="Another run is writing to s3://runs/lease"):
        elsewhere("s3://runs/lease", monkeypatch)
    first.check()
    with mock.patch.object(first, "_beat"):
        second = elsewhere("s3://runs/lease", monkeypatch, job="job-17")
    assert "Waiting up to 2 s" in " ".join(capsys.readouterr().err.split())
    restarted = elsewhere("s3://runs/lease", monkeypatch, job="job-17")
    restarted.release()
    elsewhere("s3://runs/lease", monkeypatch).release()
    assert "Waiting" not in capsys.readouterr().err
    for superseded in (first, second):
        with pytest.raises(InputError, match="Another job has taken over"):
            superseded.check()


def test_a_job_that_lost_its_lease_commits_nothing_more(s3, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job-18")

    def take_over(row):
        if row["step"] == 1:
            elsewhere("s3://runs/taken", monkeypatch, job="job-18").release()

    with pytest.raises(InputError, match="Another job has taken over s3://runs/taken"):
        train("taken", callbacks=[take_over])
    assert not s3.glob("runs/taken/**/trainer.json") and not s3.exists("runs/taken/metrics.jsonl")


def test_ranks_with_no_shared_disk_resume_under_other_stages_and_report_a_failed_part(s3, on_disk, tmp_path):
    launch = runs.launcher(*runs.preset("zero2"), forks=True)
    runs.finish(runs.start([*launch, "-m", "tests.support.bucket_ranks", tmp_path, *SMALL]))
    parameters = sum(weight.numel() for weight in library.load(on_disk).module.parameters())
    outcomes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for failed, *others in outcomes:
        assert "step-00000004: No space left on device (on rank 1)" in failed["end"]
        assert "safe in s3://runs/ranks/checkpoints/step-00000002" in failed["end"]
        assert [(one["ranks"], one["stage"]) for one in (failed, *others)] == [(2, 3), (2, 1), (2, 2)]
        assert [(one["first_step"], one["end"]) for one in others] == [(2, "finished"), (4, "finished")]
        assert all(0.4 < one["held"] / parameters < 0.6 for one in (failed, *others))
    copy = fetched(s3, train("ranks"), tmp_path)
    assert_same_run(copy, on_disk)
    parts = sorted(path.name[:6] for path in copy.glob("checkpoints/step-00000005/optimizer/*"))
    assert parts == ["index.", "state-", "state-"]
