"""Mean average precision, where an image can be of several classes."""

import torch
from torch import Tensor

from data_pipelines.errors import InputError
from data_pipelines.sample import Sample
from vlp.evaluation import chance
from vlp.evaluation.evaluators.embedding import EmbeddedDataset
from vlp.evaluation.intervals import RESAMPLES, Estimate
from vlp.evaluation.result import Result


def labels_of(sample: Sample) -> tuple[int, ...]:
    return (sample.labels or ()) if sample.label is None else (sample.label,)


def score(embedded: EmbeddedDataset, classes: Tensor) -> Result:
    """mAP over the classes that occur, from (classes, D) vectors, with a bootstrap interval."""
    targets = torch.zeros(len(embedded.images), len(classes), dtype=torch.bool)
    for row, sample in zip(targets, embedded.samples, strict=True):
        row[list(labels_of(sample))] = True
    if not (present := targets.any(0)).any():
        raise InputError("No image has a label.")
    random = torch.Generator().manual_seed(0)
    draws = (torch.randint(len(targets), (len(targets),), generator=random) for _ in range(RESAMPLES))
    weights = torch.stack([torch.ones(len(targets)), *(draw.bincount(minlength=len(targets)) for draw in draws)])
    precisions = [
        _average_precision(embedded.images @ class_vector, positives, weights)
        for class_vector, positives in zip(classes[present], targets.T[present], strict=True)
    ]
    means = torch.stack(precisions).nanmean(0)
    # Moved to centre on the estimate: resampling repeats images, which shifts average precision.
    low, high = (means[1:].nanquantile(torch.tensor([0.025, 0.975])) - means[1:].nanmedian() + means[0]).clamp(0, 1)
    estimate = Estimate(means[0].item(), low.item(), high.item())
    protocol = {**embedded.counts, "classes": len(classes), "classes_with_images": int(present.sum())}
    level = chance.mean_average_precision(len(targets), targets.sum(0)[present].tolist())
    return Result({"mean_average_precision": estimate}, protocol, chance={"mean_average_precision": level})


def _average_precision(scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """(R,) for (N,) scores under each of the (R, N) weightings. Among equal scores, the right images come last."""
    wrong_first = targets.argsort(stable=True)
    order = wrong_first[scores[wrong_first].nan_to_num(-2).argsort(descending=True, stable=True)]
    ordered, is_positive = weights[:, order], targets[order]
    positive_weights = ordered[:, is_positive]
    return (positive_weights * positive_weights.cumsum(1) / ordered.cumsum(1)[:, is_positive].clamp(min=1)).sum(
        1
    ) / positive_weights.sum(1)
