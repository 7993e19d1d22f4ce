"""Runs a grounding model on images, and gives its boxes in their pixels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import compress, takewhile

import torch
from torch import Tensor

from data_pipelines.errors import InputError
from data_pipelines.images.input_batches import chunks
from grounding.boxes import cxcywh_to_xyxy
from grounding.nms import surviving
from grounding.prompts import Prompt
from vlp.families.grounding.model import GroundingModel
from vlp.modeling.predictions import Detection, ScoredBoxes, box_phrase_pairs, finite
from vlp.modeling.predictor import Predictor

_PIXELS_IN_A_PASS = {"cpu": 1 << 20, "cuda": 1 << 24}


class GroundingPredictor(Predictor):
    """Finds the boxes that phrases name."""

    module: GroundingModel

    @property
    def threshold(self) -> float:
        return self.module.settings.threshold

    @property
    def classes(self) -> list[str]:
        return self.module.settings.classes

    def split(self, phrases: Sequence[str]) -> list[Prompt]:
        """Into as few texts as the model can take, with every phrase whole and in its order."""
        prompts = []
        while phrases:
            candidates = phrases[: self.module.settings.phrases]
            is_uncut = self.module.encode([Prompt.of(candidates)])[1][0].any(1).tolist()
            uncut = len(list(takewhile(bool, is_uncut)))
            if not uncut:
                limit = self.module.settings.tokenizer.length
                raise InputError(f"The phrase {phrases[0][:200]!r} is empty, or past the model's {limit} tokens.")
            prompts.append(Prompt.of(candidates[:uncut]))
            phrases = phrases[uncut:]
        return prompts

    def fitting(self, phrases: Sequence[str]) -> list[str]:
        """Those that the token limit leaves whole."""
        prompts = [Prompt.of([phrase]) for phrase in phrases]
        return list(compress(phrases, self.module.encode(prompts)[1].any(2)[:, 0])) if phrases else []

    def ground(
        self,
        pixels: Tensor,
        sizes: Sequence[tuple[int, int]],
        phrases: Sequence[Sequence[str]],
        threshold: float | None,
    ) -> list[list[Detection]]:
        """Each image has its own phrases. Returns its detections best first, after NMS within each phrase."""
        if threshold is None:
            threshold = self.threshold
        split = cache(self.split)
        scored = self.score_boxes(pixels, sizes, [split(tuple(of_image)) for of_image in phrases])
        return [
            _detections(boxes, of_image, threshold) if boxes else []
            for boxes, of_image in zip(scored, phrases, strict=True)
        ]

    def score_boxes(
        self, pixels: Tensor, sizes: Sequence[tuple[int, int]], prompts: Sequence[Sequence[Prompt]]
    ) -> Iterator[list[ScoredBoxes]]:
        """For the stacked results of `preprocess`, each image's (width, height) and its texts.

        The image tower sees each image once. Those that keep their aspect ratio are run by size, with no padding.
        """
        preprocess = self.module.preprocess
        at_once = max(1, _PIXELS_IN_A_PASS.get(self.device.type, 1 << 20) // preprocess.size**2)
        for part in chunks(range(len(pixels)), at_once):
            by_size = defaultdict(list)
            for index in part:
                by_size[preprocess.resized_size(*sizes[index])].append(index)
            scored = {}
            for indices in by_size.values():
                inputs = torch.stack([preprocess.unpadded(pixels[index], *sizes[index]) for index in indices])
                outputs = self._run_batch(inputs.to(self.device), [prompts[index] for index in indices], at_once)
                for index in indices:
                    scored[index] = [self._in_pixels(next(outputs), sizes[index], prompt) for prompt in prompts[index]]
            yield from (scored[index] for index in part)

    def _in_pixels(self, scored: ScoredBoxes, size: tuple[int, int], prompt: Prompt) -> ScoredBoxes:
        extent, edge = torch.tensor([self.module.preprocess.extent(*size) * 2, (*size, *size)])
        xyxy, scores = scored
        return ScoredBoxes((xyxy * extent).clamp(min=0).minimum(edge), scores[:, : len(prompt.phrases)])

    @torch.no_grad()
    def _run_batch(self, pixels: Tensor, prompts: Sequence[Sequence[Prompt]], batch_size: int) -> Iterator[ScoredBoxes]:
        pairs = [(image, prompt) for image, of_image in enumerate(prompts) for prompt in of_image]
        with self.autocast():
            maps = self.module.image(pixels)
        for first in range(0, len(pairs), batch_size):
            images, texts = zip(*pairs[first : first + batch_size], strict=True)
            tokens, phrases = self.module.encode(texts)
            tokens, phrases = tokens.map(lambda tensor: tensor.to(pixels.device)), phrases.to(pixels.device)
            with self.autocast():
                boxes, scores = self.module.candidates([level[list(images)] for level in maps], tokens, phrases)
            yield from map(ScoredBoxes, cxcywh_to_xyxy(finite(boxes)).cpu(), finite(scores).clamp(max=1).cpu())


def _detections(scored: Sequence[ScoredBoxes], phrases: Sequence[str], threshold: float) -> list[Detection]:
    xyxy, scores, indices = box_phrase_pairs(scored)
    kept = surviving(xyxy, scores, indices, threshold)
    rows = zip(indices[kept].tolist(), scores[kept].tolist(), xyxy[kept].tolist(), strict=True)
    return [Detection(phrases[index], score, tuple(box)) for index, score, box in rows]
