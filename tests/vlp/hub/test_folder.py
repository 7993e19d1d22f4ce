import json
import shutil

import pytest
import torch
from transformers import BertTokenizer

import vlp as library
from tests.support import runs
from tests.support.files import jpeg
from tests.support.foreign import bert_tokenizer


def test_a_saved_model_is_complete(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "circle"]
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(tmp_path / "words")
    run = runs.train(tmp_path / "run", f"model.tokenizer.name={tmp_path / 'words'}", runs.BERT, runs.CONVOLUTIONAL)
    model = library.load(run)
    model.save_pretrained(tmp_path / "saved")
    shutil.rmtree(run), shutil.rmtree(tmp_path / "words")
    again = library.load(tmp_path / "saved")
    assert torch.equal(again.embed_texts(["A red circle", "a"]), model.embed_texts(["a red circle", "a"]))
    assert torch.equal(again.embed_images(jpeg()), model.embed_images(jpeg()))


def test_an_unfinished_run_loads_from_its_newest_checkpoint(tiny_run, tmp_path):
    shutil.copytree(tiny_run / "checkpoints", tmp_path / "checkpoints")
    assert torch.equal(library.load(tmp_path).embed_texts("x"), library.load(tiny_run).embed_texts("x"))


def test_saving_never_replaces_other_files(tiny_run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(library.InputError, match="holds other files"):
        library.load(tiny_run).save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:5000], "model.safetensors is damaged or cut short"),
        ("vlp.json", lambda data: data[:50], "vlp.json is damaged"),
        ("vlp.json", lambda data: json.dumps({**json.loads(data), "version": 9}).encode(), "Upgrade vlp"),
        ("vlp.json", lambda data: data.replace(b'"layers": 2', b'"layers": 3'), "does not fit"),
    ],
)
def test_damage_is_named(tiny_run, tmp_path, name, damage, message):
    folder = shutil.copytree(tiny_run / "model", tmp_path / "model")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(library.InputError, match=message):
        library.load(folder)


@pytest.mark.parametrize("cut", [False, True], ids=["missing", "cut short"])
@pytest.mark.parametrize("run", ["tiny_run", "fused_run"])
def test_each_file_of_a_folder_is_missed(request, tmp_path, run, cut):
    whole = request.getfixturevalue(run) / "model"
    for number, file in enumerate(path.relative_to(whole) for path in whole.rglob("*.*")):
        path = shutil.copytree(whole, tmp_path / str(number)) / file
        path.write_bytes(path.read_bytes()[:100]) if cut else path.unlink()
        with pytest.raises(library.InputError, match=file.name):
            library.load(tmp_path / str(number))


def test_a_damaged_result_does_not_give_way_to_a_checkpoint(tiny_run, tmp_path):
    (shutil.copytree(tiny_run, tmp_path / "run") / "model/vlp.json").unlink()
    with pytest.raises(library.InputError, match="lacks vlp.json"):
        library.load(tmp_path / "run")


def test_a_result_does_not_name_a_local_folder_that_looks_like_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bert_tokenizer().save_pretrained("acme/words")
    assert (
        "acme" not in (runs.train(tmp_path / "run", "model.tokenizer.name=acme/words") / "model/vlp.json").read_text()
    )
