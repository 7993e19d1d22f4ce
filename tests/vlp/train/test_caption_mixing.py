import json
import tarfile
from dataclasses import replace

import pytest

import vlp as library
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.errors import InputError
from data_pipelines.sample import GeneratedCaption, Sample, stored_entries
from data_pipelines.sources.record import Options
from data_pipelines.tools.pack_folder import PackFolder
from tests.support import runs
from tests.support.files import jpeg, write_files, write_tar
from vlp.train.training_data import open_stream


@pytest.fixture
def table(tmp_path):
    """Images 0 to 5 have both kinds of caption, 6 only its own, and 7 only a generated one."""
    rows = [f"{n}.jpg,{f'own {n}' if n != 7 else ''},{f'generated {n}' if n != 6 else ''}" for n in range(8)]
    files = {"a.csv": "\n".join(["image,text,caption", *rows]), **{f"{n}.jpg": jpeg(n) for n in range(8)}}
    return write_files(tmp_path / "photos", files) / "a.csv"


def source(path, column="caption"):
    return f"data.train=[{{path: {path}, generated_caption_columns: [{column}]}}]"


def drawn(*overrides, parts=(range(800),)):
    stream = open_stream(runs.tiny("train.batch_size=800", *overrides))
    return [
        row
        for slots in parts
        for row in stream.read(1, slots, lambda sample, random: (sample.key, random.random(), sample.captions))[0]
    ]


def test_the_ratio_changes_only_the_captions_however_the_batch_is_split(table, capsys):
    plain, mixed = (drawn(source(table), f"data.generated_captions={ratio}") for ratio in (0, 0.25))
    assert "6 own and generated, 1 only own, 1 only generated" in " ".join("".join(capsys.readouterr()).split())
    assert [row[:2] for row in plain] == [row[:2] for row in mixed]
    assert mixed == drawn(source(table), "data.generated_captions=0.25", parts=(range(300), range(300, 800)))
    assert all(text.startswith("own") for *_, texts in plain for text in texts)
    kinds = [[texts[0].split()[0] for key, _, texts in mixed if key == f"{n}.jpg"] for n in range(8)]
    assert [set(drawn_kinds) for drawn_kinds in kinds] == [{"own", "generated"}] * 6 + [{"own"}, {"generated"}]
    assert sum(drawn_kinds.count("generated") for drawn_kinds in kinds[:6]) / 600 == pytest.approx(0.25, abs=0.05)


def test_other_peoples_shards_name_a_member_or_a_key_and_the_usual_text_may_be_the_generated_one(tmp_path):
    members = {"a.jpg": jpeg(), "a.txt": "new", "a.long": "longer", "a.json": json.dumps({"original": "old"})}
    path = str(write_tar(tmp_path / "a.tar", members))
    fingerprints = set()
    for own, generated, expected in (
        ([], [], (["new"], [])),
        ([], ["long"], (["new"], ["longer"])),
        ([], ["txt"], ([], ["new"])),
        (["original"], ["txt", "long"], (["old"], ["new", "longer"])),
    ):
        dataset = open_dataset(path, Options(caption_columns=own, generated_caption_columns=generated))
        (sample,) = stored_entries(dataset)
        assert (list(sample.captions), [caption.text for caption in sample.generated_captions]) == expected
        fingerprints.add(dataset.fingerprint)
    assert len(fingerprints) == 4
    with pytest.raises(InputError, match="no member or JSON key 'lng' for generated_caption_columns"):
        drawn(source(path, "lng"))


def test_a_run_on_which_the_key_would_do_nothing_is_refused(table):
    with pytest.raises(InputError, match="vlp caption MODEL DATA --out"):
        drawn(f"data.train={table}", "data.generated_captions=0.5")
    with pytest.raises(InputError, match="has no column 'long'"):
        drawn(source(table, "long"))
    folder = write_files(table.parent.parent / "folder", {"a.jpg": jpeg(), "a.txt": "a cat"})
    with pytest.raises(InputError, match="has no generated captions in 'caption'"):
        drawn(source(folder))
    with pytest.raises(InputError, match="draws no caption"):
        open_stream(runs.tiny("data.generated_captions=0.5", recipe=runs.GROUNDING))


def test_caption_writes_marked_captions_beside_the_references_and_resumes(vlp, fused_run, table, tmp_path, monkeypatch):
    (table.parent / "5.jpg").write_text("broken")
    command = ["caption", fused_run, table, "--shard-size", 3, "--out"]
    record = PackFolder.record

    def record_and_stop(*arguments):
        record(*arguments)
        raise InputError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(PackFolder, "record", record_and_stop)
        vlp(*command, out := tmp_path / "shards", status=2)
    first_shard = (out / "shard-000000.tar").stat().st_mtime_ns
    output = vlp(*command, out)
    assert "Packed 7 samples into 3 shards" in output and "Skipped 1" in output
    assert (out / "shard-000000.tar").stat().st_mtime_ns == first_shard
    model = library.load(fused_run)
    originals = {entry.key: entry for entry in stored_entries(open_dataset(str(table))) if isinstance(entry, Sample)}
    for sample in stored_entries(open_dataset(str(out))):
        caption = GeneratedCaption(model.caption(table.parent / sample.key), "run")
        assert sample == replace(originals[sample.key], generated_captions=(caption,))
    report = json.loads(vlp("inspect", out, "--json"))
    assert report["generated_by"] == {"run": 7}
    assert report["caption_kinds"] == {"own and generated": 6, "only generated": 1}
    assert "one data set" in vlp("caption", fused_run, table, table, "--out", out, status=2)


def test_bare_images_can_be_captioned_and_trained_on_but_not_evaluated_on(vlp, fused_run, tiny_run, tmp_path):
    photos = write_files(tmp_path / "photos", {f"{n}.jpg": jpeg(n) for n in range(4)})
    vlp("caption", fused_run, photos, "--out", out := tmp_path / "shards")
    with tarfile.open(out / "shard-000000.tar") as tar:
        assert not [name for name in tar.getnames() if name.endswith(".txt")]
    assert "only generated" in vlp("eval", tiny_run, "retrieval", out, status=2)
    with pytest.raises(InputError, match=r"set data\.generated_captions"):
        runs.train(tmp_path / "unset", f"data.train={out}")
    with pytest.raises(InputError, match="no references"):
        drawn(f"data.train={out}", "data.generated_captions=1", "data.held_out=0.5")
    run = runs.train(tmp_path / "run", f"data.train={out}", "data.generated_captions=0.5", "train.steps=2")
    assert runs.column(run, "step")[-1] == 2
