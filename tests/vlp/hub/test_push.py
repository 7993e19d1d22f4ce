"""The real client against a Hub on loopback. It reads its address once, so it runs in processes of its own."""

import html
import json
import os
import re
import sys

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import vlp as library
from tests.support import fused, heads, runs
from tests.support.files import jpeg, pairs, write_tar
from tests.support.foreign import bert_tokenizer
from tests.support.hub import READER, WRITER, Repository, loopback_hub
from tests.support.servers import http_server
from vlp.hub.privacy import public_name

NAME = "<b>x</b> | [y](z) ```"
USES = {
    "dual": 'classify("photo.jpg", ["cat", "dog"])',
    "fused": 'answer("photo.jpg", "what is this?")',
    "grounding": 'ground("photo.jpg", ["a ring"], threshold=0)',
}
EXPORTS = {
    "dual-transformers": ("dual", "transformers"),
    "dual-open_clip": ("dual", "open_clip"),
    "torch-resized": ("resized", "open_clip"),
    "dual-onnx": ("dual", "onnx"),
    "vilt": ("vilt", "transformers"),
    "owl": ("owl", "transformers"),
    "owl-onnx": ("owl", "onnx"),
}


def run(folder, url, snippets):
    (folder / "snippets.json").write_text(json.dumps(snippets))
    own = {"HF_ENDPOINT": url, "HF_HOME": str(folder / "home"), "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))} | own
    path = os.pathsep.join([str(runs.ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, runs.ROOT / "tests/support/snippets.py", "snippets.json", "printed.json"]
    runs.finish(runs.start(command, cwd=folder, env=environment | {"PYTHONPATH": path}))
    return json.loads((folder / "printed.json").read_text())


@pytest.fixture(scope="module")
def pushed(tmp_path_factory, fused_run, grounding_run):
    """What each snippet printed, the Hub's repositories, and the runs."""
    folder = tmp_path_factory.mktemp("hub")
    (folder / "photo.jpg").write_bytes(jpeg(1, (90, 50)))
    bert_tokenizer().save_pretrained(folder / "words")
    write_tar(folder / "served/a.tar", pairs(range(20)))
    with http_server(folder / "served") as port:
        sources = (
            f"data.train=['http://user:password-secret@127.0.0.1:{port}/a.tar?sig=query-secret', '{folder}/served']"
        )
        scored = "eval=" + json.dumps({NAME: {"task": "retrieval", "data": str(folder / "served")}})
        dual = runs.train(folder / "dual", sources, scored, f"model.tokenizer.name={folder / 'words'}")
    models = {
        "dual": dual,
        "fused": fused_run,
        "grounding": grounding_run,
        "vilt": fused.train(folder / "vilt", "nlvr2"),
    }
    models["resized"] = runs.train(folder / "resized", "model.preprocess.like=transformers")
    models["owl"] = runs.train(folder / "owl", *heads.HEADS["owl"], "model.text.causal=true", recipe=runs.GROUNDING)

    def push(model, name, **options):
        options = {"token": WRITER, **options}
        return f"import vlp\nprint(vlp.load({str(models[model])!r}).push_to_hub({name!r}, **{options}))"

    with loopback_hub() as (url, repositories):
        snippets = {name: push(name, f"me/{name}") for name in USES}
        snippets |= {name: push(model, name, format=format) for name, (model, format) in EXPORTS.items()}
        snippets |= {f"back {name}": f"import vlp\nprint(vlp.load('me/{name}').{call})" for name, call in USES.items()}
        snippets |= {
            "again": push("dual", "me/dual"),
            "first": push("dual", "me/changed"),
            "second": push("dual", "me/changed", format="open_clip"),
            "revision": f"import vlp\nprint(vlp.load('me/changed', revision='1').{USES['dual']})",
            "no token": push("dual", "me/other", token=None),
            "wrong token": push("dual", "me/other", token="hf_wrong_secret"),
            "reading token": push("dual", "me/other", token=READER),
            "no counterpart": push("grounding", "me/other", format="open_clip"),
            "public": push("fused", "me/dual", private=True),
            "private": push("dual", "me/private", private=True),
        }
        printed = run(folder, url, snippets)
        cards = {
            name: repositories[f"me/{name}"].commits[-1]["README.md"].decode()
            for name in [*EXPORTS, *USES]
            if f"me/{name}" in repositories
        }
        examples = {
            f"example {name}": re.search("```python\n(.*?)```", card, re.DOTALL)[1] for name, card in cards.items()
        }
        theirs = {name: examples.pop(name) for name in list(examples) if name.removeprefix("example ") in EXPORTS}
        printed |= run(folder, url, {**theirs, "imported": "import sys\nprint('vlp' in sys.modules)", **examples})
    return printed, repositories, models


@pytest.mark.parametrize("name", USES)
def test_a_model_comes_back_with_the_same_outputs(pushed, name, monkeypatch):
    printed, _, models = pushed
    monkeypatch.chdir(models["dual"].parent)
    assert printed[name].strip().endswith(f"/me/{name}")
    expected = str(eval(f"model.{USES[name]}", {"model": library.load(models[name])}))
    found, wanted = (
        list(map(float, re.findall(r"\d+\.\d+(?:e-\d+)?", text))) for text in (printed[f"back {name}"], expected)
    )
    assert wanted and found == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("name", [*USES, *EXPORTS])
def test_the_cards_example_runs(pushed, name):
    printed = pushed[0]
    assert "Error" not in printed[name]
    assert printed[f"example {name}"].startswith(("[", "tensor(")) and printed["imported"] == "False\n"


def test_the_card_has_the_tags_the_scores_and_names_as_text(pushed):
    _, repositories, models = pushed
    card = ModelCard(repositories["me/dual-open_clip"].commits[-1]["README.md"].decode())
    assert (card.data.library_name, card.data.pipeline_tag) == ("open_clip", "zero-shot-image-classification")
    scores = {f"eval/{NAME}/{one.metric_type}": one.metric_value for one in card.data.eval_results}
    assert len(scores) == 6 and scores.items() <= runs.metrics(models["dual"])[-1].items()
    prose, recipe = card.text.split("## Recipe")
    page = MarkdownIt().enable("table").render(prose)
    assert "<code>a.tar, served</code>" in page and page.count(f"<td><code>{html.escape(NAME)}</code></td>") == 6
    assert recipe.strip().startswith("````yaml") and "batch_size: 16" in recipe


def test_no_secret_and_no_local_path_is_uploaded(pushed):
    _, repositories, models = pushed
    private = [
        b"-secret",
        b"_secret",
        b"127.0.0.1",
        *(os.fsencode(path) for path in (models["dual"].parents[1], runs.ROOT, sys.prefix)),
    ]
    files = [
        (name, path, data)
        for name, one in repositories.items()
        for files in one.commits
        for path, data in files.items()
    ]
    assert [(name, path, text) for name, path, data in files for text in private if text in data] == []


def test_a_repeated_push_changes_nothing_and_another_format_leaves_no_stale_file(pushed):
    printed, repositories, _ = pushed
    assert printed["again"] == printed["dual"] and len(repositories["me/dual"].commits) == 2
    assert repositories["me/changed"].commits[-1].keys() == repositories["me/dual-open_clip"].commits[-1].keys()
    assert printed["revision"] == printed["back dual"]


def test_a_push_that_cannot_work_says_why_and_leaves_nothing(pushed):
    printed, repositories, _ = pushed
    for name, words in {
        "no token": "hf auth login",
        "wrong token": "does not accept the token",
        "reading token": "may not write there",
        "no counterpart": "cannot be exported to open_clip",
        "public": "exists and is public",
    }.items():
        assert printed[name].startswith("InputError") and words in printed[name] and "secret" not in printed[name]
    assert "me/other" not in repositories and repositories["me/private"].private


def test_repositories_that_move_are_gated_or_are_empty(tmp_path):
    files = {"config.json": b'{"model_type": "clip"}', "model.fp16.safetensors": b"a", "pytorch_model.bin": b"b"}
    shards = {"a.tar": write_tar(tmp_path / "a.tar", pairs([1])).read_bytes()}
    fetch = "import os, vlp.hub.download as d\nprint(*sorted(os.listdir(d.download_model('me/moving', False))))"
    read = "from tests.support.files import captions\nprint(captions('hf://me/{}'))"
    with loopback_hub() as (url, repositories):
        repositories |= {
            "me/moving": Repository(False, [files], queued=[{**files, "README.md": b""}]),
            "me/gated": Repository(False, [files | shards], gated=True),
            "me/empty": Repository(False),
            "me/shards": Repository(False, [shards]),
        }
        snippets = {name: f"import vlp\nvlp.load('me/{name}')" for name in ("gated", "empty")}
        snippets |= {"moving": fetch, "shards": read.format("shards/*.tar"), "gated shards": read.format("gated")}
        snippets["offline"] = f"import huggingface_hub\nhuggingface_hub.constants.HF_HUB_OFFLINE = True\n{fetch}"
        printed = run(tmp_path, url, snippets)
    assert printed["moving"] == printed["offline"] == "config.json pytorch_model.bin\n"
    assert printed["gated"].startswith("InputError: me/gated") and "gated repo" in printed["gated"]
    assert printed["empty"].startswith("InputError: me/empty is not a model")
    assert "caption 1" in printed["shards"] and "Access is refused" in printed["gated shards"]


@pytest.mark.parametrize(
    ("name", "public"),
    [
        *(
            (name, name)
            for name in ("google/siglip@v2", "datasets:uoft-cs/cifar10", "scenes:train:96", "ViT-B-32:openai")
        ),
        ("https://token@host/", "unnamed"),
        ("s3://key:secret@bucket/shards/{00..99}.tar", "{00..99}.tar"),
        ("https://host/a.tar?sig=a/b", "a.tar"),
        ("simplecache::s3://key:secret@bucket", "unnamed"),
        ("https://user:pa/ss@host/a.tar;session=secret", "a.tar"),
        ("~/photos/", "photos"),
        ("ViT-B-32:/home/me/epoch_3.pt", "epoch_3.pt"),
        ("tests/support", "support"),
    ],
)
def test_only_the_last_part_of_a_path_or_url_is_public(name, public, monkeypatch):
    monkeypatch.chdir(runs.ROOT)
    assert public_name(name) == public
