"""Chooses the samples that a run's report shows, and puts them to its saved models."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random

import torch

from data_pipelines.collection import has_field
from data_pipelines.errors import InputError, first_words
from data_pipelines.images import decode
from data_pipelines.sample import Collection, Field, Sample
from data_pipelines.stream import Stream
from vlp.hub.assembly import assemble
from vlp.hub.folder import WEIGHTS_NAME, read_tensors
from vlp.methods.fused import Fused
from vlp.methods.method import Method
from vlp.model import Model
from vlp.report import exhibits, fused_exhibits
from vlp.report.exhibits import Exhibit, Specimen

Show = Callable[[Model, Sequence[Specimen]], Iterator[Exhibit]]

_SPECIMENS, _THUMBNAIL = 24, (320, 320)
# By a model's method or, for a fused one, by each of its heads.
_SHOWS: dict[str, tuple[Show, Field | None]] = {
    "dual": (exhibits.retrieved, "captions"),
    "grounded": (exhibits.boxed, "boxes"),
    "supervised": (exhibits.classified, "label"),
    "masked": (exhibits.neighbours, None),
    "teacher": (exhibits.neighbours, None),
    "words": (fused_exhibits.filled_in, "captions"),
    "captions": (fused_exhibits.written, "captions"),
    "matching": (fused_exhibits.matched, "captions"),
    "answer": (fused_exhibits.answered, "questions"),
    "pair": (fused_exhibits.judged, "statements"),
}


class Showcase:
    def __init__(self, method: Method, evaluated: Sequence[Collection], trained_on: Sequence[Collection]) -> None:
        """Reads the samples now, and once: by the time a run stops, its data may be out of reach."""
        self._method = method
        self._plan: list[tuple[str, list[Specimen], list[Show]]] = []
        kinds = method.settings.predicts if isinstance(method, Fused) else [method.settings.method]
        for field in dict.fromkeys(_SHOWS[kind][1] for kind in kinds if kind in _SHOWS):
            shows = [_SHOWS[kind][0] for kind in kinds if kind in _SHOWS and _SHOWS[kind][1] == field]
            fitting = (one for one in (*evaluated, *trained_on) if not field or has_field(one, field))
            if collection := next(fitting, None):
                origin = (
                    f"From {collection.name}, which the run {'trains' if collection in trained_on else 'evaluates'} on."
                )
                try:
                    self._plan.append((origin, self._specimens(collection, field), shows))
                except InputError as error:
                    self._plan.append((f"No samples to show: {error}", [], []))

    def exhibits(self, folder: Path, device: torch.device, precision: str) -> list[Exhibit]:
        """Of the model in `folder`."""
        made = [Exhibit(f"By the weights in {folder.name}/.")]
        try:
            weights, tokenizer = read_tensors(folder / WEIGHTS_NAME), getattr(self._method, "tokenizer", None)
            model = Model(assemble(self._method.settings, tokenizer, weights, folder).to(device), precision)
            for origin, specimens, shows in self._plan:
                made += [Exhibit(origin), *(exhibit for show in shows for exhibit in show(model, specimens))]
        except Exception as error:  # Such as a GPU with no room for this copy. No picture is worth a run.
            made.append(Exhibit(f"The predictions could not be drawn: {first_words(error)}"))
        return made

    def _specimens(self, collection: Collection, field: Field | None) -> list[Specimen]:
        def prepare(sample: Sample, _: Random) -> Specimen:
            sample.require(*[field] if field else [])
            sides = [sample, sample.second] if field == "statements" and sample.second else [sample]
            images = [decode(one.image) for one in sides]
            if isinstance(self._method, Fused):
                inputs: list[object] = [self._method.picture_maker().of_sample(one) for one in sides]
            else:
                inputs = [self._method.preprocess(image) for image in images]
            size = images[0].size
            for image in images:
                image.thumbnail(_THUMBNAIL)
            return Specimen(sample.without_files(), images, size, inputs)

        count = min(_SPECIMENS, sum(collection.counts))
        drawn, _ = Stream([(collection, 1)], 0, count).read(1, range(count), prepare)
        return list({one.sample.key: one for one in drawn}.values())
