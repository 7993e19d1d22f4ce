import os
import pickle
import re
import resource
import shutil
from collections import Counter
from random import Random

import pytest

from data_pipelines.errors import InputError
from data_pipelines.sample import Sample
from data_pipelines.transforms.augment import Augment
from data_pipelines.transforms.preprocess import Preprocess
from tests.support import families, runs
from tests.support.files import jpeg, write_files
from vlp.modeling.collator import ImageTextCollator
from vlp.train import setup
from vlp.train.frozen_cache.frozen_part import FrozenPart
from vlp.train.frozen_cache.rows import count_of
from vlp.train.frozen_cache.store import DiskStore

CACHED = "train.cache_frozen=true"
EPOCHS = "data.train=scenes:train:16", "train={steps: 6, batch_size: 8}", "optim.eps=0.001"
STILL = "data.augment={crop_area: 1, flip: false}"
BOTH = "optim.freeze=[image,text]"
TRANSFORMERS_VIT = (
    "model.image={kind: transformers, config: {model_type: dinov2, hidden_size: 16, num_hidden_layers: 2, "
    "num_attention_heads: 2, patch_size: 8}}"
)
PLAIN_DEIT = "data.augment={crop_area: 1, flip: false, policy: null, jitter: 0}", "loss={mixup: 0, cutmix: 0}"
POOLED = "model.image.distillation_token=false", "loss={patch_cosine: 0, patch_contrast: 0, patch_mixing: 0}"
# A case of `families`, its keys, and what is cached.
CASES = {
    "both towers": ("clip", [*EPOCHS, STILL, BOTH], ["`image`", "`text`"]),
    "fixed views": ("clip", [*EPOCHS, "data.augment={fixed_views: 2, flip: true}", BOTH], ["`image`", "`text`"]),
    "flips": ("siglip", [*EPOCHS, "data.augment={crop_area: 1, flip: true}", "optim.freeze=[image]"], ["`image`"]),
    "timm and BERT": ("align", [*EPOCHS, STILL, BOTH], ["`image`", "`text`"]),
    "our lower layers": (
        "clip",
        [*EPOCHS, STILL, "optim.trained_layers=1", "train.activation_checkpointing=true"],
        ["the first layer of `image`", "the first layer of `text`"],
    ),
    "transformers' lower layers": (
        "clip",
        [
            *(*EPOCHS, STILL, TRANSFORMERS_VIT, runs.BERT, "model.text.config.num_hidden_layers=3"),
            "optim.freeze=['*.embeddings', 'image.*.layer.0', 'text.*.layer.[01]']",
        ],
        ["the first layer of `image`", "the first 2 layers of `text`"],
    ),
    "grounding": ("deformable", [STILL, BOTH], ["`image`", "`text`"]),
    "captioner": ("caption-decoder", [STILL, "optim.freeze=[image.maps]"], ["`image.maps`"]),
    "linear probe": (
        "deit",
        [*PLAIN_DEIT, *POOLED, "optim.freeze=[image]"],
        ["`image`"],
    ),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("vlp.train.frozen_cache.run_cache.cache_folder", lambda _: tmp_path / "cache")
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.fixture
def computed(monkeypatch):
    """Counts the images and texts that frozen parts are run on once a run has begun."""
    counts, call, announce = Counter(), FrozenPart.__call__, setup.announce

    def counted(part, inputs):
        counts[type(inputs).__name__] += count_of(inputs)
        return call(part, inputs)

    monkeypatch.setattr(FrozenPart, "__call__", counted)
    monkeypatch.setattr(setup, "announce", lambda *arguments: (counts.clear(), announce(*arguments)))
    return counts


def losses(run):
    return [line["loss"] for line in runs.metrics(run) if "loss" in line]


@pytest.mark.parametrize("name", CASES)
def test_a_cached_run_has_the_losses_of_a_plain_one_and_a_second_computes_nothing(tmp_path, capsys, computed, name):
    case, keys, parts = CASES[name]
    plain = families.train(tmp_path / "plain", case, *keys)
    capsys.readouterr()
    first = families.train(tmp_path / "first", case, *keys, CACHED)
    log = capsys.readouterr().err
    assert re.findall(r"Caching (.*?):", log) == parts and "not cached" not in log and computed
    assert losses(first) == pytest.approx(losses(plain), rel=1e-5, abs=1e-5)
    assert runs.largest_difference(runs.weights(first), runs.weights(plain)) < 1e-4
    assert losses(families.train(tmp_path / "second", case, *keys, CACHED)) == losses(first) and not computed


@pytest.mark.parametrize(
    ("tower", "frozen"),
    [
        # timm's checkpointing calls this one's blocks, and never the stages that hold them.
        ("{kind: timm, name: test_efficientnet}", "optim.trained_layers=1"),
        # It runs each of this one's stages again as a whole, frozen blocks and all.
        (
            "{kind: timm, name: starnet_s050}",
            "optim.freeze=['image.*.stem','image.*.stages.[01]','image.*.stages.2.[012]']",
        ),
    ],
)
def test_layers_that_activation_checkpointing_would_not_skip_are_not_cached(tmp_path, capsys, tower, frozen):
    keys = *EPOCHS, STILL, f"model.image={tower}", frozen, "train.activation_checkpointing=true"
    plain, cached = (runs.train(tmp_path / str(n), *keys, *[CACHED][:n]) for n in (0, 1))
    assert losses(cached) == pytest.approx(losses(plain), rel=1e-5, abs=1e-5)
    assert "Set train.activation_checkpointing=false" in capsys.readouterr().err


def test_each_image_is_decoded_and_encoded_once_in_the_stated_space(tmp_path, capsys, computed, cache, monkeypatch):
    decoded, call = [], Augment.__call__
    monkeypatch.setattr(Augment, "__call__", lambda *arguments: decoded.append(arguments[1]) or call(*arguments))
    keys = *EPOCHS, STILL, "optim.freeze=[image]", CACHED
    runs.train(tmp_path / "short", *keys)
    assert computed == {"Tensor": 16}
    assert "about 16 outputs in 1.7 kB, of which 0 are stored" in capsys.readouterr().err
    assert sum(file.stat().st_size for file in cache.rglob("*.values")) == 16 * 27 * 4
    decoded.clear()
    runs.train(tmp_path / "long", *keys, "train.steps=12")
    assert len(decoded) < 16 and "of which 16 are stored" in capsys.readouterr().err  # The checks before step 1.


@pytest.mark.parametrize(
    ("change", "is_reused"),
    [
        ("seed=1", False),
        ("model.preprocess.mean=[0,0,0]", False),
        ("model.preprocess.interpolation=bilinear", False),
        ("model.image.activation=quick_gelu", False),
        ("train.precision=bf16", False),
        ("optim.lr=0.1", True),
        ("model.embed_dim=8", True),
    ],
)
def test_outputs_are_reused_only_for_the_same_weights_and_preprocessing(tmp_path, computed, change, is_reused):
    keys = *EPOCHS, "train.steps=2", STILL, "optim.freeze=[image]", CACHED
    runs.train(tmp_path / "first", *keys)
    runs.train(tmp_path / "second", *keys, change)
    assert computed["Tensor"] == (0 if is_reused else 16)


def test_one_backbone_under_two_heads_that_read_it_differently_has_two_caches(tmp_path):
    keys = STILL, "optim.freeze=[image]"
    families.train(tmp_path / "mdetr", "mdetr", *keys, CACHED)
    plain, cached = (families.train(tmp_path / f"owl{n}", "owl", *keys, *[CACHED][:n]) for n in (0, 1))
    assert losses(cached) == pytest.approx(losses(plain), rel=1e-5)


def test_a_resume_is_exact_with_workers_and_evaluations_and_survives_a_damaged_cache(tmp_path, cache, computed):
    evaluation = (
        "eval.test={task: retrieval, data: 'scenes:test:12'}",
        "train.eval_every=2",
        "optim={schedule: constant, warmup: 1}",
    )
    keys = *EPOCHS, STILL, BOTH, *evaluation, "data.workers=1"
    plain, whole = runs.train(tmp_path / "plain", *keys), runs.train(tmp_path / "whole", *keys, CACHED)
    assert computed["Tensor"] == 16 + 12
    scores = [[line[key] for line in runs.metrics(run) for key in line if "eval/" in key] for run in (plain, whole)]
    assert scores[0] and scores[0] == scores[1]
    shutil.rmtree(cache)
    cache.mkdir()
    runs.train(tmp_path / "resumed", *keys, CACHED, "train.steps=1")
    resumed = runs.train(tmp_path / "resumed", *keys, CACHED)
    assert runs.largest_difference(runs.weights(resumed), runs.weights(whole)) == 0
    for file in cache.rglob("*.values"):
        file.write_bytes(bytes(200) + file.read_bytes()[200:-50])
    assert losses(runs.train(tmp_path / "damaged", *keys, CACHED)) == pytest.approx(losses(whole), abs=1e-5)
    assert 0 < computed["Tensor"] < 16


def test_teachers_are_cached(tmp_path, tiny_run, capsys, computed):
    classifier = families.train(tmp_path / "classifier", "deit")
    for case, keys, parts in (
        ("clip", [*EPOCHS, STILL, f"loss.teacher={tiny_run}"], ["`teacher.image`", "`teacher.text`"]),
        ("deit", [*PLAIN_DEIT, f"loss.teacher={classifier}"], ["`teacher`"]),
    ):
        plain, cached = (families.train(tmp_path / f"{case}{n}", case, *keys, *[CACHED][:n]) for n in (0, 1))
        assert re.findall(r"Caching (.*?):", capsys.readouterr().err) == parts and computed
        assert losses(cached) == pytest.approx(losses(plain), rel=1e-5)


@pytest.mark.parametrize(
    ("case", "keys", "reason"),
    [
        ("clip", [], "nothing to cache"),
        ("clip", ["optim.freeze=[image]"], "Try data.augment.fixed_views=4"),
        ("align", ["optim.text_lr_scale=0"], "it has dropout. Name it in optim.freeze"),
        ("clip", ["optim.freeze=[text.stack.blocks.0]"], "Freeze its embeddings too"),
        ("deit", [PLAIN_DEIT[0], *POOLED, "optim.freeze=[image]"], "under loss.mixup"),
    ],
)
def test_what_cannot_be_cached_is_said_with_a_remedy(tmp_path, capsys, cache, case, keys, reason):
    families.train(tmp_path / "run", case, *keys, CACHED)
    assert reason in capsys.readouterr().err and not list(cache.iterdir())


def test_too_little_disk_is_refused_first_and_a_disk_that_fills_does_not_stop_the_run(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(DiskStore, "update", full)
    assert len(losses(runs.train(tmp_path / "filled", *EPOCHS, STILL, BOTH, CACHED))) == 6
    assert "takes no more: No space left" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1000, 900, 100))
    with pytest.raises(InputError, match="Set VLP_CACHE to a larger disk"):
        runs.train(tmp_path / "small", *EPOCHS, STILL, BOTH, CACHED)


def test_a_store_cut_at_any_byte_gives_true_values_or_none(tmp_path):
    values = {bytes([n]) * 16: bytes([n]) * (n + 1) for n in range(3)}
    DiskStore(tmp_path / "store").update(values)
    for file in list((tmp_path / "store").iterdir()):
        whole, counts = file.read_bytes(), set()
        for length in range(len(whole) + 1):
            file.write_bytes(whole[:length])
            store = DiskStore(tmp_path / "store")
            assert all(store.get(key) in (None, value) for key, value in values.items())
            counts.add(sum(key in store for key in values))
            store.close()
        assert counts == {0, 1, 2, 3}


def test_a_store_is_opened_anew_by_a_spawned_worker(tmp_path):
    store = DiskStore(tmp_path)
    store.update({bytes(16): b"value"})
    assert bytes(16) in store
    sent = pickle.dumps(store)
    store.close()  # Such a worker inherits no open file.
    assert pickle.loads(sent).get(bytes(16)) == b"value"


def test_a_store_may_have_more_writers_than_the_limit_on_open_files(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(map(int, os.listdir("/dev/fd"))) + 20
    for number, writer in enumerate([DiskStore(tmp_path / "store") for _ in range(soft)]):
        writer.update({number.to_bytes(16): b"value"})
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, limits[1]))
    try:
        store = DiskStore(tmp_path / "store")
        assert len(store) == soft
        store.close()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(("ratio", "outputs"), [(0.02, 32), (0.98, 32), (1, 24)])
def test_the_stated_size_counts_every_kind_of_caption_that_can_be_drawn(tmp_path, capsys, ratio, outputs):
    rows = [f"{n}.jpg,own {n},a {n},b {n},c {n}" for n in range(8)]
    files = {"a.csv": "\n".join(["image,text,a,b,c", *rows]), **{f"{n}.jpg": jpeg(n) for n in range(8)}}
    table = write_files(tmp_path / "photos", files) / "a.csv"
    data = f"data.train=[{{path: {table}, generated_caption_columns: [a, b, c]}}]", f"data.generated_captions={ratio}"
    runs.train(tmp_path / "run", *data, "train={steps: 2, batch_size: 4}", "optim.freeze=[text]", CACHED)
    assert f"about {outputs} outputs" in capsys.readouterr().err


@pytest.mark.parametrize(
    "augment", [Augment(crop_area=1), Augment(crop_area=1, flip=True), Augment(fixed_views=1), Augment(fixed_views=3)]
)
def test_the_caption_drawn_does_not_depend_on_what_is_cached(augment):
    sample = Sample("photo", jpeg(1), captions=tuple("abcdefgh"))

    def examples(cached_images):
        collator = ImageTextCollator(Preprocess(size=16), augment, list, cached_images=cached_images)
        return [collator.prepare(sample, Random(n)) for n in range(20)]

    plain, missing = examples(None), examples(set())
    stored = examples({example.image_key for example in missing})
    for uncached, decoded, skipped in zip(plain, missing, stored, strict=True):
        assert uncached.caption == decoded.caption == skipped.caption
        assert uncached.image.equal(decoded.image) and skipped.image is None


def test_an_image_has_only_its_fixed_views():
    augment, rule = Augment(crop_area=0.3, jitter=0.5, fixed_views=3), Preprocess(size=16)
    views = {(augment.draw_variant(Random(n)), augment(jpeg(1), rule, Random(n)).numpy().tobytes()) for n in range(30)}
    assert len(views) == len({pixels for _, pixels in views}) == 3


def test_freeze_takes_any_part_and_names_the_choices(tmp_path):
    keys = runs.BERT, "optim.freeze=[text.network.embeddings,'image.*.norm']"
    start = setup.starting_module(runs.tiny(*keys)).state_dict()
    trained = runs.weights(runs.train(tmp_path / "run", *keys))
    unmoved = {name for name in trained if (trained[name] == start[name]).all() and "key.bias" not in name}
    assert unmoved == {name for name in trained if re.match(r"text.network.embeddings|image\..*\.norm\.", name)}
    with pytest.raises(InputError, match=r"no weight is named image.blocks. Choose from image.embed, image.stack\."):
        runs.train(tmp_path / "wrong", "optim.freeze=[image.blocks]")
    with pytest.raises(InputError, match="optim.freeze: was"):
        runs.train(tmp_path / "run", runs.BERT, "train.steps=6")
