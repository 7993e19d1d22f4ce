import json
import math
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from data_pipelines.errors import InputError
from tests.support import image_runs, runs
from tests.support.files import pairs, write_files, write_tar
from tests.support.servers import http_server
from vlp.config.trainer_state import TrainerState
from vlp.report.findings import findings
from vlp.report.history import History
from vlp.train import entry
from vlp.train.logs.report_writer import ReportWriter

HOSTILE = "<script>x</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += f"{data}\n"


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A run on remote shards with a bad sample, and its report's title after each update."""
    folder, titles, write = tmp_path_factory.mktemp("report"), [], ReportWriter.write
    files = {name: HOSTILE + content if name.endswith("txt") else content for name, content in pairs(range(20)).items()}
    write_tar(folder / "served/a.tar", files | {"00003.jpg": b"not an image"})

    def watch(*arguments):
        write(*arguments)
        titles.append(re.search("<title>(.*)</title>", (folder / "run/report.html").read_text())[1])

    with http_server(folder / "served") as port, pytest.MonkeyPatch.context() as patch:
        patch.setattr(ReportWriter, "write", watch)
        scored = "eval=" + json.dumps({HOSTILE: {"task": "retrieval", "data": str(folder / "served")}})
        keys = f"data.train=http://secret-token@127.0.0.1:{port}/a.tar?sig=secret", scored, "train.batch_size=20"
        runs.train(folder / "run", *keys, "train.steps=4")
        runs.train(folder / "run", *keys, "train.steps=11", "train.save_every=10")
    return folder / "run", titles


def test_it_is_current_at_every_checkpoint(watched):
    assert watched[1] == [f"run: step {step}" for step in ("2 of 4", "4 of 4", "10 of 11", "11 of 11")]


def test_it_stands_alone_and_keeps_text_as_text_and_secrets_out(watched):
    page = Page(watched[0] / "report.html")
    assert page.links and all(link.startswith("data:image/jpeg") for link in page.links)
    assert "script" not in page.tags and f"for “{HOSTILE}caption" in page.text and "secret" not in page.text


def test_it_has_the_curves_the_scores_from_step_0_the_skipped_data_and_the_bottleneck(watched):
    text, run = Page(watched[0] / "report.html").text, History.read(watched[0])
    for title in (
        "training loss",
        "learning rate",
        "temperature",
        "gradient norm, before clipping",
        "samples a second",
    ):
        assert f"\n{title}\n" in text
    name = f"eval/{HOSTILE}/text_to_image_r5"
    _, value, low, high = run.state.estimates[name][-1]
    assert low < value == runs.metrics(watched[0])[-1][name] < high and run.state.chance[name] == pytest.approx(5 / 19)
    interval = f"{100 * low:.1f} to {100 * high:.1f}"
    row = f"{HOSTILE}/text_to_image_r5 {value:.1%} {interval} {run.start_scores[name]:.1%} 26.3%"
    assert row in " ".join(text.split())
    assert [step for step, _ in run.curves[name]] == [0, 4, 11]
    assert "replaced: 11. 11: unreadable image." in text and "00003" in text and "skipped 1: unreadable image" in text
    assert "5.0% of the samples were bad" in text and "The bottleneck is" in text


def test_each_family_shows_its_own_predictions(grounding_run, fused_run, tmp_path):
    shown = {
        grounding_run: ["The data's boxes", "The model's boxes"],
        fused_run: ["A masked word", "Captions", "Whether a caption matches", "Answers", "Statements about two"],
        image_runs.train(tmp_path / "mae", "mae"): ["the nearest of 23 others", "filled in"],
        image_runs.train(tmp_path / "deit", "deit"): ["Classes"],
    }
    for run, titles in shown.items():
        page = Page(run / "report.html")
        assert [title for title in titles if title not in page.text] == [] and page.tags.count("img") >= 6


def test_a_run_that_diverges_leaves_a_report_that_says_so(vlp, tmp_path):
    with runs.infinite_loss_at(*range(3, 30)), pytest.raises(InputError, match="not finite"):
        runs.train(tmp_path, "train.steps=30")
    text = " ".join(Page(tmp_path / "report.html").text.split())
    assert "Diverged. The loss was not finite for 10 steps in a row" in text and "10 of 12 steps were skipped" in text
    assert "not finite at step 12" in vlp("report", tmp_path, "--out", tmp_path / "again.html")


def test_scores_from_before_an_evaluation_changed_are_left_out(tiny_run, tmp_path):
    def launch(steps, size):
        scored = f"eval.val={{task: retrieval, data: 'scenes:train:{size}'}}"
        run = History.read(runs.train(tmp_path, f"init={tiny_run}", "optim.lr=1e-9", f"train.steps={steps}", scored))
        assert findings(run) == [] and run.start_scores == run.scores
        return [step for step, _ in run.curves["eval/val/text_to_image_r1"]]

    assert [launch(4, 8), launch(6, 96), launch(6, 48)] == [[0, 4], [0, 6], [0]]


def test_a_report_neither_stops_a_run_nor_replaces_a_users_file(tmp_path, monkeypatch, capsys):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="report.html exists"):
        runs.train(tmp_path)
    monkeypatch.setattr("vlp.report.curves.Chart", None)
    entry.train(runs.tiny(f"out={tmp_path / 'run'}"))
    assert "report.html could not be written" in capsys.readouterr().err and (tmp_path / "run/model").exists()


def test_fp16_may_skip_a_few_steps():
    states = (TrainerState({}, 100_000, updates, loss_scale=1024) for updates in (99_950, 99_000))
    assert [len(findings(History("run", runs.tiny(), state, {}, {}))) for state in states] == [0, 1]


def test_a_model_that_guesses_is_told_so(tmp_path, capsys):
    runs.train(tmp_path, "model.scale=0.01", "optim.lr=1e-9", "train={steps: 50, save_every: 0, batch_size: 8}")
    warning = f"The loss is stuck at {math.log(8):.2f}, the logarithm of the batch size"
    assert warning in Page(tmp_path / "report.html").text and warning in capsys.readouterr().err


DINO = ("model={family: self_distillation}",)


@pytest.mark.parametrize(
    ("curves", "keys", "expected"),
    [
        ({"loss": [2.8, 2, 1.5, 1, 0.9]}, (), None),
        ({"loss": [0.5, 0.01, 0.01, 0.01, 0.03]}, (), None),
        ({"loss": [2.77] * 5}, ("optim.warmup=600",), None),
        ({"loss": [9, 4, 3.75, 3.74, 3.74]}, runs.SIGMOID, "stuck at 3.74"),
        ({"loss": [2.8, 1, 1, 2, 9]}, (), "risen from 1.00 to 9.00"),
        ({"loss": [5, 5.1, 5, 5, 5]}, (), "has not fallen"),
        ({"loss": [4, 3.7, 3.4, 3.1, 2.79]}, ("loss.added.mine=1",), None),
        ({"spread": [0.5] * 95 + [0.001] * 5}, DINO, "collapsed"),
        ({"teacher_entropy": [0.9, 1, 1, 1, 1]}, DINO, "The teacher says the same"),
        ({"eval/a/top1": [0.5, 0.8, 0.8, 0.7, 0.6]}, (), "fell from 80.0% at step 200 to 60.0%"),
        ({"eval/a/top1": [0.5, 0.8, 0.8, 0.79, 0.79]}, (), None),
        ({"eval/a/loss": [2, 1, 0.8, 0.7, 0.6]}, (), None),
        ({"eval/a/loss": [2, 1, 1.2, 1.4, 1.5]}, (), "rose from 1.000 at step 200 to 1.500"),
        ({"eval/a/undeclared": [2, 3, 1, 1, 1]}, (), None),
    ],
)
def test_warnings_come_only_when_they_are_due(curves, keys, expected):
    stepped = {name: [(100 * n, value) for n, value in enumerate(values, 1)] for name, values in curves.items()}
    warnings = findings(History("run", runs.tiny("train.steps=1000", *keys), TrainerState({}), stepped, {}))
    assert [expected in warning for warning in warnings] == ([True] if expected else [])


def test_runs_are_compared_even_while_one_is_writing(vlp, watched, tiny_run, tmp_path):
    other, out = shutil.copytree(tiny_run, tmp_path / "other"), tmp_path / "new/both.html"
    with (other / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    printed = vlp("report", watched[0], other, "--out", out)
    assert re.search(r"train.batch_size +20 +16\n", printed) and "optim.lr" not in printed and "secret" not in printed
    assert Page(out).tags.count("polyline") == 2 * 5 + 1 and "script" not in Page(out).tags
    lines = map(json.loads, vlp("report", watched[0], other, "--out", out, "--json").splitlines())
    assert [(line["step"], line["loss"]) for line in lines] == [
        (step, runs.column(run, "loss")[-1]) for step, run in ((11, watched[0]), (4, tiny_run))
    ]
    assert "is not a run folder" in vlp("report", tmp_path, "--out", out, status=2)
    assert "is not a comparison" in vlp("report", other, "--out", other / "report.html", status=2)


def test_one_runs_report_is_rebuilt_with_the_same_predictions(vlp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = write_files(tmp_path / "photos", pairs(range(24)))
    report = runs.train("run", f"data.train={photos}", "data.held_out=0.25", "train.steps=2") / "report.html"
    written = report.read_text()
    report.unlink()
    vlp("report", "run", "--json")
    vlp("report", "run", "--out", "elsewhere.html")
    assert not report.exists() and Page(Path("elsewhere.html")).links
    assert "text_to_image_r1" in vlp("report", "run")
    assert report.read_text() == written and Page(Path("comparison.html")).links == Page(report).links
    shutil.rmtree(photos)
    vlp("report", "run")
    assert report.read_text() == written and "could not be drawn" in Page(Path("comparison.html")).text
    report.write_text("mine")
    vlp("report", "run")
    assert report.read_text() == "mine"


@pytest.mark.parametrize("stored", ["stored/first/run", "released/first/started/grounding"])
def test_a_run_of_the_first_release_gets_a_report(vlp, tmp_path, monkeypatch, stored):
    source = runs.ROOT / "tests" / stored
    monkeypatch.chdir(shutil.copytree(source.parent, tmp_path / "copy"))
    assert "unfinished" in vlp("report", source.name)
    page = Page(Path(source.name, "report.html"))
    assert "Unfinished" in page.text and "No evaluation." in page.text and page.links
