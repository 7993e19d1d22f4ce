"""Runs a predictor over any number of images, in bounded memory.

Each function checks its arguments before an image is read. An image that cannot be read gives its error in its place.
"""

from collections.abc import Iterable, Iterator, Sequence

from data_pipelines.errors import InputError
from data_pipelines.images.input_batches import for_each, for_each_prepared
from data_pipelines.images.inputs import ImageInput
from vlp.config.evaluation import MAX_BEAMS
from vlp.modeling.abilities import Answers, Captions, Classifies, Grounds, require
from vlp.modeling.predictions import Detection, Prediction
from vlp.modeling.predictor import Predictor
from vlp.modeling.prompts import checked_texts


def classify_each(
    predictor: Predictor,
    images: Iterable[ImageInput],
    labels: Sequence[str],
    templates: str | Sequence[str],
    multi_label: bool,
    top_k: int | None,
) -> Iterator[list[Prediction] | InputError]:
    _check_top_k(top_k)
    classify = require(predictor, Classifies).classifier(labels, templates, multi_label, top_k)
    return for_each_prepared(images, predictor.image_preparer(), lambda inputs, _: classify(inputs))


def caption_each(predictor: Predictor, images: Iterable[ImageInput], beams: int) -> Iterator[str | InputError]:
    check_beams(beams)
    captioner = require(predictor, Captions)
    return for_each_prepared(images, predictor.image_preparer(), lambda inputs, _: captioner.caption(inputs, beams))


def answer_each(
    predictor: Predictor, images: Iterable[ImageInput], question: str, top_k: int | None
) -> Iterator[list[Prediction] | InputError]:
    _check_top_k(top_k)
    if not checked_texts([question])[0].strip():
        raise InputError("The question is empty.")
    answerer = require(predictor, Answers)
    return for_each_prepared(
        images,
        predictor.image_preparer(),
        lambda inputs, _: answerer.answer(inputs, [(index, question) for index in range(len(inputs))], top_k),
    )


def ground_each(
    predictor: Predictor, images: Iterable[ImageInput], phrases: Sequence[str], threshold: float | None
) -> Iterator[list[Detection] | InputError]:
    phrases = list(dict.fromkeys(checked_texts([phrases] if isinstance(phrases, str) else list(phrases))))
    if not phrases:
        raise InputError("Give at least one phrase.")
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"The threshold is from 0 to 1, not {threshold}.")
    grounder = require(predictor, Grounds)
    grounder.split(phrases)
    return for_each(
        images,
        predictor.module.preprocess,
        lambda pixels, sizes: grounder.ground(pixels, sizes, [phrases] * len(sizes), threshold),
    )


def check_beams(beams: int) -> None:
    if not 1 <= beams <= MAX_BEAMS:
        raise InputError(f"The number of beams is from 1 to {MAX_BEAMS}, not {beams}.")


def _check_top_k(top_k: int | None) -> None:
    if top_k is not None and top_k < 1:
        raise InputError(f"top_k is at least 1, not {top_k}.")
