"""Draws a sample with all its boxes and masks, for `vlp inspect --sheet`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from PIL import Image

from data_pipelines.fields.box_drawing import LabelledBox, page_picture
from data_pipelines.fields.boxes import box_names, clipped, scaled, with_masks
from data_pipelines.fields.masks.field import check_masks
from data_pipelines.images.decoding import as_viewed, open_image, upright_size
from data_pipelines.sample import Box, Sample
from data_pipelines.tools.contact_sheet import Captioned
from data_pipelines.transforms.augment import Augment
from data_pipelines.transforms.preprocess import Preprocess
from vlp.families.grounding.collator import safe_augment

_MAX_ABSENT_CLASSES_NAMED = 8
_MAX_CLASSES_WITH_OWN_COLOURS = 8


def stored_sample(sample: Sample, _: Random) -> Captioned:
    """The whole image, in its own shape."""
    boxes = _checked_boxes(sample)
    return _picture(as_viewed(open_image(sample.image)), sample, boxes), _caption(sample)


def augmented_sample(preprocess: Preprocess, augment: Augment, sample: Sample, random: Random) -> Captioned:
    """The model's input, after a crop and flip that leave all the sample's phrases true."""
    boxes = _checked_boxes(sample)
    phrases = [name for box in boxes for name in box_names(sample, box)]
    augment = safe_augment(augment, ". ".join([*sample.captions, *phrases, *sample.absent]))
    pixels, moved = augment.with_fields(open_image(sample.image), replace(sample, boxes=boxes), preprocess, random)
    image = preprocess.to_image(pixels)
    return _picture(image, moved, scaled(moved.boxes or (), *image.size)), _caption(sample)


def _checked_boxes(sample: Sample) -> tuple[Box, ...]:
    sample.require("boxes")
    size = upright_size(open_image(sample.image))
    check_masks(sample, *size)
    return tuple(box._replace(xyxy=clipped(box.xyxy, *size)) for box in sample.boxes or ())


def _picture(image: Image.Image, sample: Sample, boxes: Sequence[Box]) -> Image.Image:
    """A class has one colour on the whole sheet, unless there are too many to tell their colours apart."""
    classes = sample.classes if len(sample.classes) <= _MAX_CLASSES_WITH_OWN_COLOURS else ()
    return page_picture(image, _labelled(sample, boxes, image.size), phrases=classes)


def _labelled(sample: Sample, boxes: Sequence[Box], size: tuple[int, int]) -> list[LabelledBox]:
    """A box has its first name, and the caption has the others. The largest come first, as they get the labels."""
    by_size = sorted(boxes, key=lambda box: (box.xyxy[0] - box.xyxy[2]) * (box.xyxy[3] - box.xyxy[1]))
    labelled = [LabelledBox(_names(sample, box)[0], box.xyxy, dashed=box.crowd) for box in by_size]
    return with_masks(labelled, by_size, sample.mask_transform, size)


def _names(sample: Sample, box: Box) -> list[str]:
    return [f"{name} (crowd)" if box.crowd else name for name in box_names(sample, box) or ["(no name)"]]


def _caption(sample: Sample) -> str:
    """The file's name, what the boxes hold, and what is absent, each on its own line."""
    boxes = sample.boxes or ()
    counts = Counter(" / ".join(_names(sample, box)) for box in boxes)
    listed = "; ".join(f"{names} ({count})" if count > 1 else names for names, count in counts.most_common())
    noun = ("model-labelled " if sample.boxes_by_model else "") + ("box" if len(boxes) == 1 else "boxes")
    lines = [sample.key, f"{len(boxes)} {noun}: {listed}" if boxes else "No box."]
    present = {sample.classes[box.label] for box in boxes if box.label is not None}
    absent_classes = [sample.classes[label] for label in sample.absent_labels]
    if len(absent_classes) > _MAX_ABSENT_CLASSES_NAMED:
        which = ("the other " if present else "all ") if sample.negative_labels is None else ""
        absent_classes = [f"{which}{len(absent_classes):,} classes"]
    if absent := [*sample.absent, *absent_classes]:
        lines.append(f"Absent: {'; '.join(absent)}")
    return "\n".join(lines)
