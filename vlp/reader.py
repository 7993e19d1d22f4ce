"""Asks a fused model about pictures: whether a text fits, what is missing from it, an answer, or a caption."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from threading import Lock

import torch
from PIL import Image
from torch import Tensor

from data_pipelines.errors import InputError
from data_pipelines.input_batches import chunks
from data_pipelines.pictures import Picture, Pictures, PixelMaker
from data_pipelines.rows import Row
from data_pipelines.sample import fill_template
from vlp.beam_search import beam_search
from vlp.detector import Detector
from vlp.methods.exercises import tag_texts
from vlp.methods.fused import Fused
from vlp.methods.fused_settings import Head
from vlp.methods.generative import Generative
from vlp.predictions import Prediction, best_first, finite

_TOKENS_IN_A_PASS = {"cpu": 1 << 11, "cuda": 1 << 17}
_ABILITIES: dict[Head, tuple[str, str]] = {
    "matching": ("match texts to images", "matching"),
    "words": ("fill in words", "masked_words"),
    "captions": ("write captions", "captions"),
    "answer": ("answer questions", "answer"),
    "pair": ("judge pairs of images", "pair"),
}


def inability(head: Head) -> InputError:
    ability, objective = _ABILITIES[head]
    return InputError(f"This model cannot {ability}. That takes a fused model trained with loss.{objective}.")


class Reader:
    def __init__(self, method: Fused, autocast: Callable[[], AbstractContextManager[object]]) -> None:
        self.method, self.maker, self._autocast = method, method.picture_maker(), autocast
        self._detector: Detector | None = None
        self._lock = Lock()

    @property
    def device(self) -> torch.device:
        return next(self.method.parameters()).device

    def picture_maker(self) -> Callable[[Image.Image], Picture]:
        """For images that come without regions. It loads the model's detector, if it has one."""
        if isinstance(maker := self.maker, PixelMaker):
            return maker.of_image
        if maker.detector is None:
            raise InputError(
                "This model reads regions from a detector that vlp cannot run, so it takes no plain images. "
                "`vlp eval` runs it on shards that hold such regions."
            )
        with self._lock:
            detector = self._detector = self._detector or Detector(maker.detector, self.device)
        return lambda image: maker.of_regions(detector(image))

    def ids(self, texts: Sequence[str]) -> list[tuple[int, ...]]:
        return [tuple(text.ids) for text in self.method.tokenizer.with_words(texts)]

    def prompts(self, labels: Sequence[str], templates: Sequence[str]) -> list[tuple[int, ...]]:
        return self.ids([fill_template(template, label) for label in labels for template in templates])

    def match(self, pictures: Sequence[Picture], texts: Sequence[Sequence[tuple[int, ...]]]) -> list[Tensor]:
        """Each picture's logits for its own texts. Equal texts get equal logits, so rounding breaks no tie."""
        pairs = dict.fromkeys((picture, ids) for picture, own in enumerate(texts) for ids in own)
        logits = torch.cat([torch.empty(0, 1), *self.logits("matching", pictures, [Row(*pair) for pair in pairs])])
        places = {pair: place for place, pair in enumerate(pairs)}
        return [logits[[places[picture, ids] for ids in own], 0] for picture, own in enumerate(texts)]

    def label_logits(self, pictures: Sequence[Picture], labels: Sequence[str], templates: Sequence[str]) -> Tensor:
        """(N, labels), the mean over the templates."""
        logits = self.match(pictures, [self.prompts(labels, templates)] * len(pictures))
        return torch.stack(logits).unflatten(1, (len(labels), -1)).mean(2)

    def classify(
        self, pictures: Sequence[Picture], labels: Sequence[str], templates: Sequence[str], top_k: int | None
    ) -> list[list[Prediction]]:
        logits = self.label_logits(pictures, labels, templates)
        return best_first(labels, logits, logits.sigmoid(), top_k)

    def answer(
        self, pictures: Sequence[Picture], questions: Sequence[tuple[int, str]], top_k: int | None
    ) -> list[list[Prediction]]:
        """Each question comes with its picture's number."""
        rows = list(map(Row, (picture for picture, _ in questions), self.ids([text for _, text in questions])))
        pieces, answers = self.logits("answer", pictures, rows), self.method.settings.answers
        return [row for logits in pieces for row in best_first(answers, logits, logits.sigmoid(), top_k)]

    @torch.no_grad()
    def caption(self, pictures: Sequence[Picture], beams: int) -> list[str]:
        method, captions = self.method, list[str]()
        assert isinstance(method, Generative)
        for some in chunks(pictures, max(1, 4 * self._rows_at_once(pictures, 0) // beams)):
            packed = self._packed(some)
            with self._autocast():
                step = method.writer(packed, self._tags(some), beams)
                longest = method.settings.tokenizer.length
                written = beam_search(step, len(some), beams, method.specials, longest, self.device)
            captions += map(method.tokenizer.to_text, written)
        return captions

    def logits(self, head: Head, pictures: Sequence[Picture], rows: Sequence[Row]) -> Iterator[Tensor]:
        """In pieces on the CPU, with a row for each output that is read. The pictures' tags are added here."""
        tags, longest = self._tags(pictures), max((len(row.words) for row in rows), default=0)
        for some in chunks(rows, 2 * -(-self._rows_at_once(pictures, longest) // 2)):  # A pair stays together.
            numbers = {old: new for new, old in enumerate(dict.fromkeys(row.picture for row in some))}
            renumbered = [row._replace(picture=numbers[row.picture], tags=tags[row.picture]) for row in some]
            packed = self._packed([pictures[old] for old in numbers])
            with torch.no_grad(), self._autocast():
                states, _ = self.method.encode(packed, renumbered)
                logits = self.method.predict(head, states)
            yield finite(logits).cpu()

    def _rows_at_once(self, pictures: Sequence[Picture], words: int) -> int:
        largest = Pictures.pack([max(pictures, key=lambda picture: len(picture.values))])
        tokens = self.method.image.lengths(largest)[0] + words
        return max(1, _TOKENS_IN_A_PASS.get(self.device.type, _TOKENS_IN_A_PASS["cpu"]) // tokens)

    def _packed(self, pictures: Sequence[Picture]) -> Pictures:
        """Outside autocast, which refuses to join half-precision features."""
        return Pictures.pack(pictures).map(lambda tensor: tensor.to(self.device))

    def _tags(self, pictures: Sequence[Picture]) -> list[list[int]]:
        return [text.ids for text in tag_texts(self.method.tokenizer, [picture.tags for picture in pictures])]
