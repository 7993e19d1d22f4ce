"""Generated captions for `vlp caption --out`: a model writes one for each sample while the samples are packed."""

from collections.abc import Sequence
from dataclasses import replace
from threading import Lock
from typing import Any

from data_pipelines.errors import UnusableSample
from data_pipelines.hashing import stable_hash
from data_pipelines.images.decoding import decode
from data_pipelines.sample import GeneratedCaption, Sample
from vlp.encoders.tower import weight_peaks
from vlp.inference import check_beams
from vlp.labelling import shareable_name
from vlp.modeling.abilities import Captions


class Recaptioner:
    """Adds a model's caption to each sample's generated captions. The sample's own stay as they are."""

    def __init__(self, captioner: Captions, model_name: str, beams: int, precision: str) -> None:
        check_beams(beams)
        self._captioner, self._beams = captioner, beams
        self._lock = Lock()
        self.model_name = shareable_name(model_name)
        self.fingerprint = stable_hash("captions", self.model_name, weight_peaks(captioner.module), beams, precision)
        self.blank_captions = 0
        """How many captions came out empty, and were not stored."""

    def __call__(self, samples: Sequence[Sample]) -> list[Sample | UnusableSample]:
        """Many threads decode at once, and one at a time uses the model."""
        inputs = list(map(self._prepared, samples))
        usable = [prepared for prepared in inputs if not isinstance(prepared, UnusableSample)]
        with self._lock:
            texts = [text.strip() for text in self._captioner.caption(usable, self._beams)] if usable else []
            self.blank_captions += texts.count("")
        remaining = iter(texts)
        return [
            prepared if isinstance(prepared, UnusableSample) else self._with_caption(sample, next(remaining))
            for sample, prepared in zip(samples, inputs, strict=True)
        ]

    def _prepared(self, sample: Sample) -> Any:
        """The model's input, or the `UnusableSample`. Without stored regions, a region model runs its detector."""
        try:
            if sample.regions is not None:
                return self._captioner.sample_preparer()(sample)
            return self._captioner.image_preparer()(decode(sample.image))
        except UnusableSample as error:
            return error

    def _with_caption(self, sample: Sample, text: str) -> Sample:
        caption = GeneratedCaption(text, self.model_name)
        if not text or caption in sample.generated_captions:
            return sample
        return replace(sample, generated_captions=(*sample.generated_captions, caption))
