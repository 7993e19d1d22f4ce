"""Run lengths, the masks field, and the alignment of a mask with its box and its pixels."""

import io
import json
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from pycocotools import mask as coco_masks
from scipy.ndimage import binary_dilation, binary_erosion

from data_pipelines.dataset.opening import open_dataset
from data_pipelines.errors import UnusableSample
from data_pipelines.fields.masks import run_lengths
from data_pipelines.fields.masks.field import check_masks
from data_pipelines.fields.masks.tensors import VOID, label_map, mask_tensors
from data_pipelines.fields.table import FIELD_TYPES
from data_pipelines.images.decoding import as_viewed, decode, open_image
from data_pipelines.sample import Box, Mask, Sample, stored_entries
from data_pipelines.shards.fields import to_members, to_sample
from data_pipelines.sources.record import Options
from data_pipelines.synthetic.drawing import COLOURS
from data_pipelines.synthetic.splits import scene
from data_pipelines.tools.pack import Packer
from data_pipelines.transforms.augment import Augment
from data_pipelines.transforms.preprocess import Preprocess

# By EXIF orientation, the turn from the upright image to the pixels that a camera stores.
STORING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
RULES = [{"resize": rule} for rule in ("crop", "squash", "pad", "keep_ratio")]
RULES += [{"resize": rule, "patch_size": 8} for rule in ("patches", "fit")]


def test_run_lengths_agree_with_pycocotools():
    random = np.random.default_rng(0)
    for _ in range(100):
        cells = random.random(random.integers(1, 9, 2)) < random.choice([0, 0.1, 0.5, 1])
        pixels = np.kron(cells, np.ones(random.integers(1, 40, 2), bool))
        theirs = coco_masks.encode(np.asfortranarray(pixels, np.uint8))
        mask = run_lengths.encode(pixels)
        assert mask == (*pixels.shape, theirs["counts"].decode())
        assert np.array_equal(run_lengths.decode(mask), pixels)
        assert run_lengths.area(mask) == pixels.sum()
        assert run_lengths.bounding_box(mask) == (Image.fromarray(pixels).getbbox() or (0, 0, 0, 0))


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        *((Mask(4, 4, counts), "bad mask") for counts in ("", "5", "99", "é", "o", "oooooooooo0", "a0O")),
        (Mask(5, 4, "d0"), "mask of another image size"),
        (Mask(4, 4, "0" * 4_000_001), "mask too large"),
    ],
)
def test_a_damaged_mask_fails_the_check(mask, cause):
    with pytest.raises(UnusableSample) as error:
        check_masks(Sample("", b"", boxes=(Box((0, 0, 4, 4), mask=mask),)), 4, 4)
    assert error.value.cause == cause


def test_masks_are_stored_and_read_back():
    sample = scene("panoptic", 0)
    sample = replace(sample, boxes=(*sample.boxes, Box((1, 2, 3, 4), label=0)))
    members = {f"0.{extension}": data for extension, data in to_members(sample, "jpg").items()}
    assert to_sample(members, sample.classes) == sample
    assert not sample.has("masks") and not mask_tensors(sample, 8, 8)[-1].any()
    assert b"mask" not in to_members(scene("refs", 0), "jpg")["json"]


def _write_triangle(folder, form, orientation, random):
    """A red triangle, annotated on a copy of another size, and perhaps before the EXIF rotation."""
    width, height = random.choice([(240, 160), (150, 270)])
    points = [(0.2, 0.25), (0.7, 0.35), (0.3, 0.65)]
    points = np.array([[edge + random.uniform(-0.08, 0.08) for edge in point] for point in points]) * (width, height)
    inside = Image.new("L", (width, height))
    ImageDraw.Draw(inside).polygon((points - 0.5).ravel().tolist(), 1)
    photo = Image.fromarray(np.asarray(inside)[..., None] * np.array([255, 0, 0], np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    (folder / "images").mkdir()
    (photo.transpose(STORING[orientation]) if orientation > 1 else photo).save(folder / "images/a.jpg", exif=exif)
    if orientation > 4 and random.random() < 0.7:
        inside = inside.transpose(STORING[orientation])
        x, y = points.T
        points = np.stack([height - y if orientation in (7, 8) else y, width - x if orientation in (6, 7) else x], 1)
    zoom = random.choice([1, 2])
    inside, points = inside.resize([side * zoom for side in inside.size], Image.Resampling.NEAREST), points * zoom
    if form == "label map":
        (folder / "masks").mkdir()
        inside.save(folder / "masks/a.png")
        (folder / "classes.txt").write_text("void\nred\n")
        return folder
    runs = run_lengths.to_coco(run_lengths.encode(np.asarray(inside)))
    annotation = {"image_id": 1, "category_id": 1, "bbox": [*points.min(0), *np.ptp(points, axis=0)]}
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": inside.width, "height": inside.height}],
        "annotations": [annotation | {"segmentation": [points.ravel().tolist()] if form == "polygon" else runs}],
        "categories": [{"id": 1, "name": "red"}],
    }
    (folder / "instances.json").write_text(json.dumps(content))
    return folder / "instances.json"


@pytest.mark.parametrize("form", ["polygon", "run lengths", "label map"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mask_its_box_and_its_pixels_stay_aligned_under_every_transform(tmp_path, form, orientation):
    random = Random(f"{form} {orientation}")
    dataset = open_dataset(str(_write_triangle(tmp_path, form, orientation, random)), Options(masks=True))
    Packer(resize=120, workers=1).pack(lambda: dataset, tmp_path / "shards")
    for sample in (*stored_entries(dataset), *stored_entries(open_dataset(str(tmp_path / "shards")))):
        check_masks(sample, *as_viewed(decode(sample.image)).size)  # An upright image is not turned again.
        for rule in RULES:
            augment = Augment(crop_area=random.choice([0.4, 1]), flip=True, min_scale=random.choice([0.6, 1]))
            preprocess = Preprocess(size=random.choice([48, 96]), **rule)
            if preprocess.patch_size:  # Scale jitter is for grounding, which takes no patches.
                augment = augment.model_copy(update={"min_scale": 1})
            pixels, moved = augment.with_fields(open_image(sample.image), sample, preprocess, random)
            red = np.asarray(preprocess.to_image(pixels))[..., 0] > 127
            (mask,) = mask_tensors(moved, *red.shape).numpy()
            assert (mask & red).sum() > 0.8 * (mask | red).sum(), rule
            assert np.argwhere(mask).mean(0) == pytest.approx(np.argwhere(red).mean(0), abs=1), rule
            assert not (red & ~binary_dilation(mask, iterations=3)).any(), rule
            assert np.array_equal(label_map(moved, *red.shape), np.where(mask, 0, VOID))
            box = np.multiply(moved.boxes[0].xyxy, red.shape[::-1] * 2)
            slack = (np.array(Image.fromarray(mask).getbbox()) - box) * (1, 1, -1, -1)
            assert slack.min() > -1.5, rule
            assert moved.boxes[0].stuff or slack.max() < 3.5, rule  # A sharp corner may cover no pixel's centre.


def test_a_crop_cuts_stuff_but_no_thing():
    sample = scene("panoptic", 3)
    stuff = replace(sample, boxes=tuple(box for box in sample.boxes if box.stuff))
    whole = replace(stuff, boxes=tuple(box._replace(stuff=False) for box in stuff.boxes))
    for each, is_cut in ((stuff, True), (whole, False)):
        _, moved = Augment(crop_area=0.2).with_fields(open_image(each.image), each, Preprocess(size=32), Random(1))
        assert (moved.mask_transform.crop != (0, 0, 64, 64)) == is_cut


def test_the_scenes_masks_are_what_shows_of_each_shape():
    palette = np.array(list(COLOURS.values()))
    touching = 0
    for number in range(40):
        sample = scene("masks-test", number)
        masks, pixels = mask_tensors(sample, 64, 64).numpy(), np.asarray(decode(sample.image)).astype(int)
        assert masks.sum(0).max() == 1
        bright = pixels.max(2) > 145
        assert (bright & masks.any(0)).sum() > 0.9 * (bright | masks.any(0)).sum()
        for box, mask in zip(sample.boxes, masks, strict=True):
            interior = pixels[binary_erosion(mask)]  # The pixels of an edge are blends.
            colours = np.abs(interior[:, None] - palette).sum(2).argmin(1)
            assert np.bincount(colours).max() > 0.95 * len(colours)
            assert box.xyxy == Image.fromarray(mask).getbbox()
        touching += (np.roll(masks[0], 1, 0) & masks[1:].any(0)).any()
        panoptic = scene("panoptic-test", number)
        assert panoptic.labels_every_pixel and (mask_tensors(panoptic, 64, 64).sum(0) == 1).all()
    assert touching > 10
    assert len({scene(split, 0).image for split in ("masks", "masks-val", "masks-test")}) == 3


def test_a_mask_is_drawn_where_it_lies_after_a_flip():
    inside = np.zeros((100, 200), bool)
    inside[50:, :40] = inside[90:, :80] = True
    file = io.BytesIO()
    Image.new("RGB", (200, 100)).save(file, "PNG")
    sample = Sample("", file.getvalue(), boxes=(Box((0, 50, 80, 100), mask=run_lengths.encode(inside)),))
    preprocess = Preprocess(size=200, resize="squash")
    pixels, moved = Augment(crop_area=1, flip=True).with_fields(open_image(sample.image), sample, preprocess, Random(1))
    assert moved.mask_transform.flipped
    drawn = np.asarray(FIELD_TYPES["boxes"].draw(moved, preprocess.to_image(pixels))).any(2)
    assert drawn[150, 180] and not drawn[150, 140] and not drawn[:, :110].any()
