"""What a model makes of a few samples, as captioned pictures. Nothing here waits for another rank."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps

from data_pipelines.box_drawing import LabelledBox, draw_boxes
from data_pipelines.contact_sheet import Captioned
from data_pipelines.rows import Row
from data_pipelines.sample import Sample
from data_pipelines.wording import random_question
from vlp.drawing import is_drawable, pictures
from vlp.model import Model
from vlp.predictions import Prediction, finite

_QUERIES, _FOUND, _SHOWN, _BOXED, _PHRASES = 4, 5, 6, 4, 3
_SIDE, _SIDE_WITH_BOXES = 170, 280


class Specimen(NamedTuple):
    sample: Sample
    thumbnails: list[Image.Image]
    size: tuple[int, int]
    """Of the whole image."""
    inputs: list[Any]
    """Pixels, or a fused model's pictures. Like the thumbnails, two for a pair."""


class Exhibit(NamedTuple):
    title: str
    pictures: Sequence[Captioned] = ()
    side: int = _SIDE


def retrieved(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    texts = list(dict.fromkeys(one.sample.captions[0] for one in specimens))[:_QUERIES]
    cosines = finite(model.embed_texts(texts) @ model._dual.embed_pixels(_pixels(specimens)).T)
    for text, own in zip(texts, cosines, strict=True):
        found = [(specimens[n], float(own[n])) for n in own.argsort(descending=True)[:_FOUND].tolist()]
        cells = [
            (one.thumbnails[0], f"{cosine:.2f}" + " ✓ has this caption" * (text in one.sample.captions))
            for one, cosine in found
        ]
        yield Exhibit(f"The best of {len(specimens)} images for “{text}”", cells)


def neighbours(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    pixels = _pixels(specimens)
    vectors = finite(model._viewer.embed_pixels(pixels))
    for number, own in enumerate(vectors[:_QUERIES] @ vectors.T):
        nearest = [n for n in own.argsort(descending=True).tolist() if n != number][:_FOUND]
        cells = [(specimens[n].thumbnails[0], f"{own[n]:.2f}") for n in nearest]
        yield Exhibit(
            f"An image, and the nearest of {len(specimens) - 1} others",
            [(specimens[number].thumbnails[0], "this one"), *cells],
        )
    for drawn in pictures(model._method, pixels[:2]) if is_drawable(model._method) else ():
        yield Exhibit("Inside the tower", [(image, name) for name, image in drawn.items()])


def classified(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    assert model._classifier
    some, classes = specimens[:_SHOWN], model._classifier.method.settings.classes
    ranked = model._classifier.ranked(_pixels(some), classes, top_k=3)
    yield _captioned(
        "Classes",
        some,
        [
            f"{_listed(own)}\nTrue: {one.sample.captions[0] if one.sample.captions else one.sample.label}"
            for one, own in zip(some, ranked, strict=True)
        ],
    )


def boxed(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    some, locator, truths, asked = specimens[:_BOXED], model._locator, list[list[LabelledBox]](), list[list[str]]()
    for one in some:
        (text, spans), answers = random_question(one.sample, 2 * _PHRASES, Random(0))
        named = sorted(zip(spans, answers, strict=True), key=lambda pair: not pair[1])[:_PHRASES]
        boxes = one.sample.boxes or ()
        truths.append([LabelledBox(text[slice(*span)], boxes[n].corners) for span, numbers in named for n in numbers])
        asked.append(locator.fitting(list(dict.fromkeys(text[slice(*span)] for span, _ in named))))
    found = locator.ground_each(_pixels(some), [one.size for one in some], asked, threshold=None)
    predicted = [[LabelledBox(box.phrase, box.box, box.score) for box in own] for own in found]
    titles = "True boxes", f"The model's boxes that score {locator.method.settings.threshold:g}"
    for title, boxes_of_each in zip(titles, (truths, predicted), strict=True):
        cells = [
            (_with_boxes(one, own, phrases), "Asked for: " + "; ".join(phrases) + "\nNo box." * (not own))
            for one, own, phrases in zip(some, boxes_of_each, asked, strict=True)
        ]
        yield Exhibit(title, cells, _SIDE_WITH_BOXES)


def filled_in(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    reader, some = model._reader("words"), specimens[:_SHOWN]
    tokenizer, notes = reader.method.tokenizer, []
    for one, (ids, words) in zip(some, tokenizer.with_words([one.sample.captions[0] for one in some]), strict=True):
        note = ""
        if words:  # The longest word, which is seldom one that needs no image.
            word, texts = max(
                ((word, tokenizer.to_text([ids[n] for n in word])) for word in words), key=lambda pair: len(pair[1])
            )
            masked = [reader.method.specials.mask if place in word else token for place, token in enumerate(ids)]
            guess = next(reader.logits("words", one.inputs, [Row(0, masked, read=word)])).argmax(1).tolist()
            before, inside, after = map(tokenizer.to_text, (ids[: word[0]], guess, ids[word[-1] + 1 :]))
            note = f"{before} [{inside}] {after}\nTrue: {texts}"
        notes.append(note)
    yield _captioned("A masked word, filled in", some, notes)


def written(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    some = specimens[:_SHOWN]
    captions = model._reader("captions").caption([one.inputs[0] for one in some], beams=1)
    yield _captioned(
        "Captions", some, [f"{text}\nTrue: {one.sample.captions[0]}" for one, text in zip(some, captions, strict=True)]
    )


def matched(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    reader, some = model._reader("matching"), specimens[:_SHOWN]
    pairs = [(one.sample.captions[0], some[n - 1].sample.captions[0]) for n, one in enumerate(some)]
    logits = reader.match([one.inputs[0] for one in some], [reader.ids(pair) for pair in pairs])
    notes = [
        f"{chances[0]:.2f} for its own: {own}\n{chances[1]:.2f} for another's: {other}"
        for (own, other), chances in zip(pairs, map(torch.sigmoid, logits), strict=True)
    ]
    yield _captioned("Whether a caption matches", some, notes)


def answered(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    some = specimens[:_SHOWN]
    queries = [one.sample.queries[0] for one in some]
    answers = model._reader("answer").answer(
        [one.inputs[0] for one in some], list(enumerate(query.text for query in queries)), top_k=1
    )
    yield _captioned(
        "Answers",
        some,
        [
            f"{query.text}\n{_listed(own)}\nTrue: {query.answers[0]}"
            for query, own in zip(queries, answers, strict=True)
        ],
    )


def judged(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    reader, cells = model._reader("pair"), []
    for one in specimens[:_BOXED]:
        query, pair = one.sample.queries[0], Image.new("RGB", (2 * _SIDE_WITH_BOXES + 8, _SIDE_WITH_BOXES), "white")
        rows = [Row(side, reader.ids([query.text])[0], second=bool(side)) for side in (0, 1)]
        chance = next(reader.logits("pair", one.inputs, rows)).softmax(1)[0, 1]
        for side, image in enumerate(one.thumbnails):
            pair.paste(ImageOps.pad(image, (_SIDE_WITH_BOXES,) * 2, color="white"), (side * (_SIDE_WITH_BOXES + 8), 0))
        cells.append((pair, f"{query.text}\nChance that it holds: {chance:.2f}\nIs: {query.answers[0]}"))
    yield Exhibit("Statements about two images", cells, _SIDE_WITH_BOXES)


def _pixels(specimens: Sequence[Specimen]) -> torch.Tensor:
    return torch.stack([one.inputs[0] for one in specimens])


def _listed(predictions: Sequence[Prediction]) -> str:
    return "\n".join(f"{one.score:.2f} {one.label}" for one in predictions)


def _captioned(title: str, specimens: Sequence[Specimen], notes: Sequence[str]) -> Exhibit:
    return Exhibit(title, [(one.thumbnails[0], note) for one, note in zip(specimens, notes, strict=True)])


def _with_boxes(specimen: Specimen, boxes: Sequence[LabelledBox], phrases: Sequence[str]) -> Image.Image:
    image = ImageOps.contain(specimen.thumbnails[0], (_SIDE_WITH_BOXES,) * 2)
    zoom = image.width / specimen.size[0]
    scaled = [box._replace(corners=[zoom * edge for edge in box.corners]) for box in boxes]
    return draw_boxes(image, scaled, phrases, least_side=1)
