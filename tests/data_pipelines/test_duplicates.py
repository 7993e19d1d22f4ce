"""The search for copies of an image, and the held-out split that keeps them together."""

import numpy as np
import pytest

from data_pipelines.curation import duplicates
from data_pipelines.curation.perceptual_hash import HASHED_IMAGE, MAX_DISTANCE
from data_pipelines.dataset import held_out
from data_pipelines.dataset.held_out import TrainingPart, find_copies
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.sample import stored_entries
from tests.support.files import encoded, pairs, photo, write_tar


def hashed(bits):
    images = np.zeros(len(bits), HASHED_IMAGE)
    images["place"] = images["content"] = np.arange(len(bits))
    images["bits"], images["comparable"] = np.packbits(bits, axis=1), True
    return images


@pytest.mark.parametrize("exact_pairs", [10**9, 0])
def test_every_copy_is_found_even_of_an_image_that_has_very_many(monkeypatch, exact_pairs):
    monkeypatch.setattr(duplicates, "EXACT_SEARCH_PAIRS", exact_pairs)
    random = np.random.default_rng(0)
    originals = np.r_[np.arange(1100), np.arange(100), [7] * 200]
    images = hashed((random.random((1100, 256)) < 0.5)[originals] ^ (random.random((1400, 256)) < 0.02))
    assert duplicates.kept_copies(images, np.zeros(1400, int)).tolist() == originals.tolist()
    assert duplicates.copies_among(images[1000:], images[:1000]).tolist() == [-1] * 100 + originals[1100:].tolist()
    assert duplicates.copy_groups(images).tolist() == originals.tolist()


def test_a_slowly_changing_series_is_thinned_by_the_filter_and_is_one_group_for_the_split():
    series = hashed(np.arange(256) < MAX_DISTANCE * np.arange(5)[:, None])
    assert duplicates.kept_copies(series, np.zeros(5, int)).tolist() == [0, 0, 2, 2, 4]
    assert set(duplicates.copy_groups(series)) == {0}


def shard_of(tmp_path, seeds):
    """A photo's first sample is the original. Its others are the same file and smaller copies, in turn."""
    members = {}
    for number, seed in enumerate(seeds):
        scale = 1 if seeds[:number].count(seed) % 2 == 0 else 2 + number % 2
        members |= {f"{number}.jpg": encoded(photo(seed).reduce(scale)), f"{number}.txt": str(seed)}
    return open_dataset(str(write_tar(tmp_path / "a.tar", members)))


def seeds_in(part):
    return [int(sample.captions[0]) for sample in stored_entries(part)]


@pytest.mark.parametrize("seeds", [[*range(25)] * 4, [*range(60), *range(30), *[99] * 30]], ids=["rows", "placeholder"])
def test_the_held_out_split_keeps_copies_together_and_keeps_its_size(tmp_path, seeds):
    data = shard_of(tmp_path, seeds)
    plain, split = TrainingPart(data, 0.2), TrainingPart(data, 0.2, find_copies(data))
    held, trained = seeds_in(split.held_out), seeds_in(split)
    assert set(seeds_in(plain.held_out)) & set(seeds_in(plain))
    assert not set(held) & set(trained) and sorted(held + trained) == sorted(seeds)
    assert len(held) == pytest.approx(0.2 * (len(seeds) - seeds.count(99)), abs=3) and 99 not in held
    assert split.fingerprint != plain.fingerprint


def test_without_copies_the_split_is_the_released_one(tmp_path):
    data = open_dataset(str(write_tar(tmp_path / "a.tar", pairs(range(20)))))
    split = TrainingPart(data, 0.2, find_copies(data))
    assert (split.held_out.places, split.fingerprint) == ([(0, 0), (0, 6), (0, 11), (0, 17)], 978700246380026958)


def test_data_of_two_images_is_still_split(tmp_path):
    data = shard_of(tmp_path, [0, 1] * 20)
    split = TrainingPart(data, 0.1, find_copies(data))
    assert split.held_out.has_too_few_images and split.fingerprint == TrainingPart(data, 0.1).fingerprint


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("_MAX_SAMPLES", 9, "over 9 samples"),
        ("_MAX_GB", 1e-6, "GB of images"),
        ("_MAX_REMOTE_GB", 1e-6, "GB of remote"),
    ],
)
def test_past_a_limit_nothing_is_hashed_and_it_is_said(tmp_path, monkeypatch, capsys, limit, value, words):
    data = shard_of(tmp_path, [*range(10)])
    data.files.is_remote = "REMOTE" in limit
    monkeypatch.setattr(held_out, limit, value)
    assert find_copies(data) is None and words in capsys.readouterr().err
    assert (find_copies(data, resuming=True) is not None) == data.files.is_remote
