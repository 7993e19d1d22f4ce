"""Visual question answering (VQA), and true-or-false statements about two images (NLVR2)."""

from collections import defaultdict
from itertools import islice
from typing import Any

import torch

from data_pipelines.dataset.scan import ScannedSample
from data_pipelines.fields import answers
from vlp.evaluation import chance
from vlp.evaluation.evaluators.per_sample import PerSampleEvaluator
from vlp.evaluation.intervals import proportion
from vlp.evaluation.result import MISTAKES_SHOWN, Mistake, Result
from vlp.evaluation.task import Task, TaskData
from vlp.modeling.abilities import Answers, ClassifiesPairs
from vlp.registry import TASKS

_KINDS = {"yes/no": "yes_no", "number": "number", "other": "other"}


def vqa(predictor: Answers, data: TaskData, workers: int) -> Result:
    """VQA's soft accuracy of the best answer, over all questions and by answer type."""

    def predict(batch: list[ScannedSample], inputs: list[Any]) -> list[list[str]]:
        questions = [(image, query.text) for image, item in enumerate(batch) for query in item.sample.queries]
        best = (ranking[0].label for ranking in predictor.answer(inputs, questions, top_k=1))
        return [list(islice(best, len(item.sample.queries))) for item in batch]

    scanned, predictions, counts = PerSampleEvaluator(predictor, workers).map_samples(
        data.dataset, "questions", predict
    )
    answered = [
        (image, query, answer)
        for image, item in enumerate(scanned)
        for query, answer in zip(item.sample.queries, predictions[image], strict=True)
    ]
    accuracies = torch.tensor([answers.accuracy(answer, query.answers) for _, query, answer in answered])
    images = torch.tensor([image for image, _, _ in answered])
    estimates = {"accuracy": proportion(accuracies, images)}
    for kind, name in _KINDS.items():
        of_kind = torch.tensor([query.group == kind for _, query, _ in answered])
        if of_kind.any():
            estimates[f"accuracy_{name}"] = proportion(accuracies[of_kind], images[of_kind])
    mistakes = []
    for number in (accuracies == 0).nonzero()[:MISTAKES_SHOWN, 0].tolist():
        image, query, answer = answered[number]
        mistakes.append(Mistake(scanned[image].place, f"{query.text}\nIs: {query.answers[0]}\nSaid: {answer}"))
    return Result(estimates, {**counts, "questions": len(answered)}, mistakes)


def nlvr2(predictor: ClassifiesPairs, data: TaskData, workers: int) -> Result:
    """Accuracy, and `consistency`: the fraction of sentences that are predicted correctly for all their image pairs."""

    def predict(scanned: list[ScannedSample], inputs: list[Any]) -> list[list[bool]]:
        statements = [(pair, query.text) for pair, item in enumerate(scanned) for query in item.sample.queries]
        predictions = iter(predictor.pair_logits(inputs, statements).argmax(1).tolist())
        return [
            [next(predictions) == (query.answers[0] == "true") for query in item.sample.queries] for item in scanned
        ]

    scanned, hits, counts = PerSampleEvaluator(predictor, workers).map_samples(data.dataset, "statements", predict)
    sentences = defaultdict[object, list[bool]](list)
    mistakes = []
    for item, sample_hits in zip(scanned, hits, strict=True):
        for query, hit in zip(item.sample.queries, sample_hits, strict=True):
            sentences[query.group or (item.place, query.text)].append(hit)
            if not hit:
                mistakes.append(Mistake(item.place, f"{query.text}\nIs: {query.answers[0]}"))
    groups = torch.repeat_interleave(torch.tensor([len(sentence_hits) for sentence_hits in sentences.values()]))
    estimates = {
        "accuracy": proportion(
            torch.tensor([hit for sentence_hits in sentences.values() for hit in sentence_hits]), groups
        ),
        "consistency": proportion(torch.tensor([all(sentence_hits) for sentence_hits in sentences.values()])),
    }
    all_right = sum(chance.TWO_CHOICES ** len(sentence_hits) for sentence_hits in sentences.values()) / len(sentences)
    levels = {"accuracy": chance.TWO_CHOICES, "consistency": all_right}
    return Result(estimates, {**counts, "statements": len(groups)}, mistakes[:MISTAKES_SHOWN], chance=levels)


TASKS.add("vqa", Task("questions", {Answers: vqa}, ("shuffle_images",)), __name__)
TASKS.add("nlvr2", Task("statements", {ClassifiesPairs: nlvr2}, ("shuffle_images",)), __name__)
