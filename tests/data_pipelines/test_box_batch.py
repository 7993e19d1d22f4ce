"""Boxes and words stay true through rotation, crops, flips and padding."""

from random import Random

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from data_pipelines.sample import Box, Sample, Span
from data_pipelines.transforms.augment import Augment
from data_pipelines.transforms.preprocess import Preprocess
from grounding.prompts import random_prompt
from tests.support.files import encoded
from vlp.families.grounding.collator import box_example, safe_augment

SIZE = 96


def white_box(pixels):
    rows, columns = np.nonzero(np.asarray(pixels).min(2) > 200)
    return float(columns.min()), float(rows.min()), float(columns.max() + 1), float(rows.max() + 1)


def marked(caption, orientation=1):
    image, exif = Image.new("RGB", (800, 500)), Image.Exif()
    image.paste("white", (90, 60, 300, 210))
    exif[ExifTags.Base.Orientation] = orientation
    image.info["exif"] = exif.tobytes()
    box = Box(white_box(ImageOps.exif_transpose(image)), (Span(0, 0, len(caption)),))
    return Sample("key", encoded(image, exif=exif), (caption,), boxes=(box,))


def examples(sample, resize="squash"):
    preprocess, augment = Preprocess(size=SIZE, resize=resize), Augment(crop_area=0.2, flip=True)
    return [box_example(sample, Random(seed), preprocess, augment, 1) for seed in range(8)]


@pytest.mark.parametrize("resize", ["squash", "pad"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_box_stays_on_its_object(orientation, resize):
    made = examples(marked("a card", orientation), resize)
    assert len({example.xyxy[0] for example in made}) == len(made)
    for example in made:
        assert [SIZE * edge for edge in example.xyxy[0]] == pytest.approx(white_box(example.image), abs=1.3)


@pytest.mark.parametrize(
    "caption", ["the card on the LEFT", "leftmost card", "la carte à gauche", "card 2", "northeast"]
)
def test_words_for_a_side_stop_flips_and_crops(caption):
    first, *others = examples(marked(caption))
    assert first.xyxy[0][2] < 0.5 and all(torch.equal(first.image, other.image) for other in others)


def test_words_for_a_place_stop_crops_but_not_flips():
    assert len({example.xyxy[0] for example in examples(marked("the top card"))}) == 2


@pytest.mark.parametrize(
    ("kept", "texts"),
    [
        (
            "crop and flip",
            ["a bright red bus", "a café", "cafe\u0301. dog", "a sidewalk", "an upright piano", "leftovers"],
        ),
        (
            "crop and flip",
            ["a wall clock", "a vest in a forest", "a cute laptop", "a party", "an Easter egg", "mp3 player"],
        ),
        (
            "crop and flip",
            ["the man\u2019s hat", "the Citroën", "an almost full cup", "a topping", "a centipede", "a hedge"],
        ),
        ("flip", ["topmost cup", "the nearest cup", "tallest", "centered", "cup, partially hidden", "both sides"]),
        ("", ["topleft cup", "right-hand cup", "left_eye", "at three o'clock", "2nd cup", "westernmost", "righthand"]),
        ("", ["左边的杯子", "a xícara à esquerda", "el café de la izquierda", "vänster kopp", "the чашка слева"]),
    ],
)
def test_only_whole_words_of_position_hold_augmentation_back(kept, texts):
    for text in texts:
        augment = safe_augment(Augment(crop_area=0.2, flip=True), text)
        assert (augment.crop_area < 1, augment.flip) == ("crop" in kept, "flip" in kept), text


def test_class_names_make_the_text_with_absent_ones_as_negatives():
    classes = ["cat", "hot dog", "dog", "cup", "sheep"]
    boxes = Box((0, 0, 1, 1), label=2), Box((0, 0, 1, 1), label=4, crowd=True), Box((1, 1, 2, 2), label=2)
    labelled_prompts = [
        random_prompt(Sample("key", b"", boxes=boxes, classes=classes), 4, Random(n)) for n in range(30)
    ]
    asked = {
        (text[start:end], tuple(numbers))
        for (text, phrases), box_indices in labelled_prompts
        for (start, end), numbers in zip(phrases, box_indices, strict=True)
    }
    assert asked == {("dog", (0, 2)), ("cat", ()), ("hot dog", ()), ("cup", ())}
    long_texts = [labelled_prompt for labelled_prompt in labelled_prompts if len(labelled_prompt.box_indices) == 3]
    assert {any(labelled_prompt.box_indices) for labelled_prompt in long_texts} == {True, False}
