"""What each head of a fused model makes of a few samples."""

from collections.abc import Iterator, Sequence

from PIL import Image, ImageOps

from data_pipelines.rows import Row
from vlp.model import Model
from vlp.reader import Reader
from vlp.report.exhibits import LARGE_CELLS, LARGE_SIDE, SMALL_CELLS, Exhibit, Specimen, captioned, listed

_GAP = 8


def filled_in(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    some = specimens[:SMALL_CELLS]
    yield captioned("A masked word, filled in", some, (_filled_in(model._reader("words"), one) for one in some))


def written(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    some = specimens[:SMALL_CELLS]
    captions = model._reader("captions").caption([one.inputs[0] for one in some], beams=1)
    notes = (f"{text}\nTrue: {one.sample.captions[0]}" for one, text in zip(some, captions, strict=True))
    yield captioned("Captions", some, notes)


def matched(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    reader, some, notes = model._reader("matching"), specimens[:SMALL_CELLS], []
    for number, one in enumerate(some):
        own, other = one.sample.captions[0], some[number - 1].sample.captions[0]
        chances = reader.match(one.inputs, [reader.ids([own, other])])[0].sigmoid()
        notes.append(f"{chances[0]:.2f} for its own: {own}\n{chances[1]:.2f} for another's: {other}")
    yield captioned("Whether a caption matches", some, notes)


def answered(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    some, notes = specimens[:SMALL_CELLS], []
    for number, one in enumerate(some):
        query = one.sample.queries[number % len(one.sample.queries)]
        (answers,) = model._reader("answer").answer(one.inputs, [(0, query.text)], top_k=1)
        notes.append(f"{query.text}\n{listed(answers)}\nTrue: {query.answers[0]}")
    yield captioned("Answers", some, notes)


def judged(model: Model, specimens: Sequence[Specimen]) -> Iterator[Exhibit]:
    reader, cells = model._reader("pair"), []
    for one in specimens[:LARGE_CELLS]:
        query, pair = one.sample.queries[0], Image.new("RGB", (2 * LARGE_SIDE + _GAP, LARGE_SIDE), "white")
        rows = [Row(side, reader.ids([query.text])[0], second=bool(side)) for side in (0, 1)]
        chance = next(reader.logits("pair", one.inputs, rows)).softmax(1)[0, 1]
        for side, image in enumerate(one.thumbnails):
            pair.paste(ImageOps.pad(image, (LARGE_SIDE, LARGE_SIDE), color="white"), (side * (LARGE_SIDE + _GAP), 0))
        cells.append((pair, f"{query.text}\nChance that it holds: {chance:.2f}\nIs: {query.answers[0]}"))
    yield Exhibit("Statements about two images", cells, LARGE_SIDE)


def _filled_in(reader: Reader, specimen: Specimen) -> str:
    """Masks the longest word, which is seldom one that needs no image."""
    tokenizer = reader.method.tokenizer
    ((ids, words),) = tokenizer.with_words(specimen.sample.captions[:1])
    if not (spelled := {tokenizer.to_text([ids[place] for place in word]): word for word in words}):
        return "Its caption has no word."
    word = spelled[truth := max(spelled, key=len)]
    masked = [reader.method.specials.mask if place in word else token for place, token in enumerate(ids)]
    guess = next(reader.logits("words", specimen.inputs, [Row(0, masked, read=word)])).argmax(1).tolist()
    before, inside, after = map(tokenizer.to_text, (ids[: word[0]], guess, ids[word[-1] + 1 :]))
    return f"{before} [{inside}] {after}\nTrue: {truth}"
