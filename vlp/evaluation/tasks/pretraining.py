"""Image-text matching (ITM) and masked language modelling (MLM), as evaluation tasks."""

from collections.abc import Iterable, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from data_pipelines.dataset.scan import ScannedSample
from data_pipelines.dataset.shuffled_images import ShuffledImages
from data_pipelines.errors import InputError
from data_pipelines.hashing import random_subset, stable_hash
from data_pipelines.progress import console
from vlp import ranks
from vlp.encoders.tokenizer import TokenizedText
from vlp.evaluation import chance
from vlp.evaluation.evaluators.per_sample import PerSampleEvaluator
from vlp.evaluation.intervals import mean, proportion
from vlp.evaluation.result import MISTAKES_SHOWN, Mistake, Result
from vlp.evaluation.task import Task, TaskData
from vlp.modeling.abilities import FillsMasks, Matches
from vlp.registry import TASKS

_MASK_PROBABILITY = 0.15


def itm(predictor: Matches, data: TaskData, workers: int) -> Result:
    """Image-text matching: every caption, once with its own image and once with another as a negative."""
    evaluator = PerSampleEvaluator(predictor, workers)

    def predict(batch: list[ScannedSample], inputs: list[Any]) -> list[Tensor]:
        return predictor.match(inputs, [predictor.token_ids(item.sample.captions) for item in batch])

    scanned, positive_logits, counts = evaluator.logits(data.dataset, "captions", predict)
    shuffled, negative_logits, _ = evaluator.logits(ShuffledImages(data.dataset, "false pairs"), "captions", predict)
    positives = list(zip(scanned, positive_logits, strict=True))
    negatives = {item.place: logits for item, logits in zip(shuffled, negative_logits, strict=True)}
    # A margin is above 0 where the model is right.
    per_image = [torch.cat([logits, -negatives[item.place]]) for item, logits in positives if item.place in negatives]
    if not per_image:
        raise InputError(f"{data.dataset.name} has too few usable samples to make false pairs of.")
    margins = torch.cat(per_image)
    images = torch.repeat_interleave(torch.tensor(list(map(len, per_image))))
    worst = sorted(positives, key=lambda pair: float(pair[1].min()))[:MISTAKES_SHOWN]
    mistakes = [
        Mistake(item.place, f"Refused: {item.sample.captions[logits.argmin()]}")
        for item, logits in worst
        if logits.min() <= 0
    ]
    estimates = {"accuracy": proportion(margins > 0, images), "loss": mean(softplus(-margins), images)}
    if unpaired := len(scanned) - len(per_image):
        counts |= {"images": len(per_image), "skipped": counts["skipped"] | {"lent an unusable image": unpaired}}
    return Result(estimates, {**counts, "pairs": len(margins)}, mistakes, chance={"accuracy": chance.TWO_CHOICES})


def mlm(predictor: FillsMasks, data: TaskData, workers: int) -> Result:
    """Masked language modelling. Each of `words` is masked on its own, or else a fixed 15% of each caption's words."""
    words = data.settings.words or ()
    tokenizer = predictor.module.tokenizer
    wanted = {tuple(text.ids[1:-1]) for text in tokenizer.with_words(words)}
    for word, text in zip(words, tokenizer.with_words(words), strict=True):
        if len(text.words) != 1 or set(text.ids[1:-1]) & set(tokenizer.special_tokens().others):
            raise InputError(f"{word!r} is not one word that the model's tokenizer knows.")

    def maskings(text: TokenizedText) -> list[list[list[int]]]:
        """For each forward pass, the words to mask, each as the positions of its tokens."""
        if words:
            return [[word] for word in text.words if tuple(text.ids[place] for place in word) in wanted]
        return [
            [text.words[n] for n in random_subset(len(text.words), _MASK_PROBABILITY, Random(stable_hash(text.ids)))]
        ]

    def predict(batch: list[ScannedSample], inputs: list[Any]) -> list[list[tuple[bool, float, str]]]:
        """For each sample and masked word: whether all its tokens are right, its loss, and a note if it is wrong."""
        rows, masked_words, labels = [], [], list[int]()
        for image, item in enumerate(batch):
            for text in tokenizer.with_words(item.sample.captions):
                for masked in filter(None, maskings(text)):
                    places = [place for word in masked for place in word]
                    rows.append((image, text.ids, places))
                    masked_words += [(image, text.ids, word) for word in masked]
                    labels += (text.ids[place] for place in places)
        predictions, losses = list[int](), list[float]()
        for logits in predictor.mlm_logits(inputs, rows):
            row_labels = torch.tensor(labels[len(losses) : len(losses) + len(logits)])
            losses += cross_entropy(logits, row_labels, reduction="none").tolist()
            predictions += logits.argmax(1).tolist()
        outcomes: list[list[tuple[bool, float, str]]] = [[] for _ in batch]
        outputs = zip(predictions, losses, strict=True)
        for image, ids, word in masked_words:
            predicted_ids, token_losses = zip(*(next(outputs) for _ in word), strict=True)
            is_correct = list(predicted_ids) == ids[word[0] : word[-1] + 1]
            note = (
                ""
                if is_correct
                else " ".join(map(tokenizer.to_text, (ids[: word[0]], predicted_ids, ids[word[-1] + 1 :])))
            )
            outcomes[image].append((is_correct, sum(token_losses), note))
        return outcomes

    scanned, outcomes, counts = PerSampleEvaluator(predictor, workers).map_samples(data.dataset, "captions", predict)
    if not (per_word := [(image, *outcome) for image, of_image in enumerate(outcomes) for outcome in of_image]):
        raise InputError(f"No caption of {data.dataset.name} has a word to mask.")
    if words and ranks.is_first():
        texts = (text for item in scanned for text in tokenizer.with_words(item.sample.captions))
        _warn_of_unused(words, tokenizer.with_words(words), texts)
    images, hits, losses = (torch.tensor([row[column] for row in per_word]) for column in range(3))
    worst = [per_word[n] for n in losses.argsort(descending=True)[:MISTAKES_SHOWN].tolist()]
    mistakes = [
        Mistake(scanned[image].place, f"Filled in as: {note}") for image, is_correct, _, note in worst if not is_correct
    ]
    protocol = {**counts, "words": len(per_word), "masked": list(words) or _MASK_PROBABILITY}
    return Result({"accuracy": proportion(hits, images), "loss": mean(losses, images)}, protocol, mistakes)


def _warn_of_unused(words: Sequence[str], tokenized: Iterable[TokenizedText], texts: Iterable[TokenizedText]) -> None:
    unused = {tuple(text.ids[1:-1]): word for word, text in zip(words, tokenized, strict=True)}
    for text in texts:
        for word in text.words:
            unused.pop(tuple(text.ids[place] for place in word), None)
        if not unused:
            return
    listed = ", ".join(map(repr, unused.values()))
    console.print(f"Warning: no caption has {listed}, so the score covers only the other words. Check the spelling.")


_OPTIONS = ("caption_columns", "shuffle_images")
TASKS.add("itm", Task("captions", {Matches: itm}, _OPTIONS, joins_repeated_images=True), __name__)
TASKS.add("mlm", Task("captions", {FillsMasks: mlm}, (*_OPTIONS, "words")), __name__)
