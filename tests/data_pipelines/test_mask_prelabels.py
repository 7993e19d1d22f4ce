import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from scipy.ndimage import binary_dilation, binary_fill_holes

from data_pipelines.errors import InputError
from data_pipelines.fields.masks.run_lengths import bounding_box, encode
from data_pipelines.prelabels.outlines import MAX_OUTLINE_POINTS, MAX_PARTS, outline
from data_pipelines.prelabels.table import WRITERS
from data_pipelines.prelabels.writer import Prelabel
from tests.support.files import jpeg, write_files

RING, PAIR, EMPTY = np.zeros((3, 40, 60), bool)
RING[5:25, 0:30], RING[10:15, 10:20] = True, False
PAIR[20:40, 25:35], PAIR[30:40, 50:60] = True, True


def filled(points, height, width):
    return coco_masks.decode(coco_masks.frPyObjects([np.ravel(points).tolist()], height, width))[..., 0].astype(bool)


def written(format, tmp_path, classes=("ring", "pair")):
    photos = write_files(tmp_path / "photos", {"a.jpg": jpeg(size=(60, 40))})
    writer = WRITERS[format](
        tmp_path / ("out" if format in ("yolo", "png") else "out.json"), [str(photos)], [str(photos / "a.jpg")]
    )
    boxes = [Prelabel(n, 0.5 + n / 10, bounding_box(mask), mask) for n, mask in enumerate(map(encode, (RING, PAIR)))]
    writer.write([(0, [*boxes, Prelabel(0, 0.1, (1, 1, 9, 9), encode(EMPTY))])], classes, "m")
    return writer.out, " ".join(writer.notes())


def test_an_outline_is_the_mask_with_its_holes_filled():
    random = np.random.default_rng(0)
    for _ in range(100):
        mask = random.random(random.integers(2, 14, 2)) < random.uniform(0.3, 0.9)
        if mask.any():
            polygon, expected = outline(encode(mask)), binary_fill_holes(mask)
            assert np.array_equal(filled(polygon.points, *mask.shape), expected)
            assert bool(polygon.holes) == (expected != mask).any() and not polygon.is_thinned


def test_an_outline_keeps_to_its_limits():
    mask = np.tri(3000, dtype=bool)
    mask[0:1000:2, 2000] = True
    polygon = outline(encode(mask))
    assert polygon.is_thinned and len(polygon.points) <= MAX_OUTLINE_POINTS and polygon.parts == 501 > MAX_PARTS
    assert (filled(polygon.points, 3000, 3000) != mask).mean() < 1e-3


def test_coco_keeps_masks_exactly(tmp_path):
    import supervision

    out, _ = written("coco", tmp_path)
    coco = COCO(out)
    assert np.array_equal([coco.annToMask(one) for one in coco.anns.values()], [RING, PAIR, EMPTY])
    assert [one["area"] for one in coco.anns.values()] == [550, 300, 0]
    (theirs,) = supervision.DetectionDataset.from_coco(str(tmp_path / "photos"), str(out)).annotations.values()
    assert np.array_equal(theirs.mask, [RING, PAIR, EMPTY])


def test_yolo_counts_what_a_polygon_cannot_hold(tmp_path):
    import supervision

    out, notes = written("yolo", tmp_path)
    assert "has none: 1." in notes and "by lines: 1." in notes and "is empty: 1." in notes
    expected = [binary_fill_holes(RING), PAIR]
    rows = [np.array(row.split()[1:], float).reshape(-1, 2) for row in (out / "labels/a.txt").read_text().splitlines()]
    assert np.array_equal([filled(row * (60, 40), 40, 60) for row in rows], expected)
    paths = (str(out / name) for name in ("images", "labels", "data.yaml"))
    (theirs,) = supervision.DetectionDataset.from_yolo(*paths).annotations.values()
    assert theirs.class_id.tolist() == [0, 1] and (theirs.mask >= expected).all()
    assert (theirs.mask[0] <= binary_dilation(expected[0], np.ones((3, 3)))).all()  # It fills the outline's own pixels.


def test_a_label_map_gives_a_pixel_to_the_best_score(tmp_path):
    out, notes = written("png", tmp_path)
    assert np.array_equal(Image.open(out / "masks/a.png"), np.where(PAIR, 2, RING)) and "higher score: 1." in notes
    assert (out / "classes.txt").read_text() == "background\nring\npair\n"
    with pytest.raises(InputError, match="254 classes"):
        written("png", tmp_path, list(map(str, range(255))))
    Image.new("P", (60, 40)).save(out / "masks/a.png")
    with pytest.raises(InputError, match="corrections"):
        written("png", tmp_path)


def test_label_studio_counts_the_masks_that_it_leaves_out(tmp_path):
    assert "Masks left out: 3." in written("label-studio", tmp_path)[1]
