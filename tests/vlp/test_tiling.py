"""Tiled search, with a stand-in for the model that boxes whatever it can see of each coloured rectangle."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vlp
from data_pipelines.errors import InputError
from tests.support.files import picture
from vlp import tiling
from vlp.tiling import merge_views, search_in_tiles, tile_views


def searched(size, objects, tile, sees_whole_image=False):
    canvas = np.zeros(size[::-1], np.uint8)
    for level, (x0, y0, x1, y1) in enumerate(objects, start=1):
        canvas[y0:y1, x0:x1] = level

    def search(views):
        for view in views:
            levels, found = np.asarray(view)[..., 0], []
            for level in np.unique(levels[levels > 0]) if sees_whole_image or view.size != size else ():
                rows, columns = (levels == level).nonzero()
                box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                found.append(vlp.Detection("slab", 1 / (1 + len(rows) % 7 / 10), tuple(map(float, box))))
            yield found

    (detections,) = search_in_tiles([Image.fromarray(canvas)], tile, search)
    return sorted(detection.box for detection in detections)


@given(st.integers(1, 3000), st.integers(32, 700))
def test_tiles_cover_the_image_and_overlap_by_a_fifth(width, tile):
    whole, *tiles = tile_views(width, 20, tile)
    assert whole == (0, 0, width, 20) and bool(tiles) == (width > tile)
    assert all(right - left == tile for left, _, right, _ in tiles)
    assert not tiles or (tiles[0][0], tiles[-1][2]) == (0, width)
    assert all(first[2] - second[0] >= tile / 5 for first, second in pairwise(tiles))


@given(st.tuples(st.integers(0, 280), st.integers(0, 180), st.integers(3, 300), st.integers(3, 200)), st.booleans())
def test_an_object_gets_one_whole_box_wherever_tile_edges_cut_it(place, sees_whole_image):
    x, y, width, height = place
    box = x, y, min(x + width, 300), min(y + height, 200)
    assert searched((300, 200), [box], 64, sees_whole_image) == [box]


def test_neighbours_and_an_object_within_anothers_box_stay_apart():
    objects = [(10, 10, 150, 120), (40, 40, 60, 60), (150, 10, 290, 120), (100, 130, 104, 134), (104, 130, 108, 134)]
    assert searched((300, 200), objects, 64) == searched((300, 200), objects, 64, True) == sorted(objects)


def test_a_merged_box_has_the_best_score_and_the_uncut_extent_and_phrases_never_merge():
    views = tile_views(180, 100, 100)
    whole = [vlp.Detection("cat", 0.6, (50, 10, 130, 50)), vlp.Detection("dog", 0.3, (50, 10, 130, 50))]
    left, right = vlp.Detection("cat", 0.9, (48, 8, 100, 50)), vlp.Detection("cat", 0.7, (80, 10, 133, 52))
    assert merge_views(views, [whole, [left], [right]]) == [vlp.Detection("cat", 0.9, whole[0].box), whole[1]]
    faint = vlp.Detection("cat", 0.01, (40, 0, 180, 50))
    assert merge_views(views, [[faint], [left], [right]]) == [vlp.Detection("cat", 0.9, (48, 8, 133, 52))]


def test_a_model_searches_tiles_within_the_limits(grounding_run, monkeypatch):
    model, image = vlp.load(grounding_run), picture(size=(180, 100))
    plain = model.ground(image, "a ring", threshold=0)
    assert model.ground(image, "a ring", threshold=0, tile=180) == plain
    tiled = model.ground(image, "a ring", threshold=0, tile=100)
    best_of_right = model.ground(image.crop((80, 0, 180, 100)), "a ring", threshold=0)[0].score
    assert len(tiled) > len(plain) and tiled[0].score >= max(plain[0].score, best_of_right) - 1e-5
    for tile, words in ((31, "at least 32"), (64.5, "whole number"), (32, "the limit is 1,024")):
        with pytest.raises(InputError, match=words):
            model.ground(Image.new("RGB", (900, 900)), "a ring", tile=tile)
    monkeypatch.setattr(tiling, "MAX_BOXES", len(plain))
    with pytest.raises(InputError, match="Raise the threshold"):
        model.ground(image, "a ring", threshold=0, tile=100)
