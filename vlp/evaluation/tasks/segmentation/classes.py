"""What the segmentation tasks with classes share: the check of their data, and sums and means over classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.dataset.opening import first_usable
from data_pipelines.errors import UnusableSample
from data_pipelines.sample import Sample
from data_pipelines.sources.record import Options
from grounding.average_precision import bootstrap_weights
from grounding.class_names import unknown_classes, unknown_classes_note
from vlp.evaluation.intervals import RESAMPLES, Estimate, from_resamples
from vlp.evaluation.result import Result
from vlp.evaluation.task import TaskData


def require_classes(sample: Sample) -> None:
    if not sample.classes or any(box.label is None for box in sample.boxes or ()):
        raise UnusableSample("masks with no class")


def with_classes(data: TaskData, _: Options) -> TaskData:
    refusal = "has no masks with classes. For phrases, the task is referring-segmentation."
    first_usable(data.dataset, require_classes, refusal)
    return data


class ClassCounts(NamedTuple):
    """One image's K kinds of count, for only the N classes that have any."""

    labels: np.ndarray
    counts: np.ndarray
    """(K, N)"""

    @staticmethod
    def of(*counts: np.ndarray) -> "ClassCounts":
        """Each is (classes,)."""
        labels = np.flatnonzero(np.any(counts, 0))
        return ClassCounts(labels, np.array(counts)[:, labels])


def resampled_sums(images: Sequence[ClassCounts], classes: int) -> np.ndarray:
    """(K, classes, 1 + R): the sums over the images as they are, and then over R bootstrap resamples of them."""
    sums = np.zeros((len(images[0].counts), classes, 1 + RESAMPLES))
    for (labels, counts), weights in zip(images, bootstrap_weights(len(images), RESAMPLES), strict=True):
        sums[:, labels] += counts[..., None] * weights
    return sums


def ratio(part: np.ndarray, total: np.ndarray) -> np.ndarray:
    """NaN where the total is 0."""
    return part / np.where(total > 0, total, np.nan)


def means_over_classes(metrics: Mapping[str, np.ndarray]) -> dict[str, Estimate]:
    """From each metric's (classes, 1 + R). A class with NaN is left out, and so is a metric that has only those."""
    return {
        metric: from_resamples(np.ma.masked_invalid(values).mean(0).compressed())
        for metric, values in metrics.items()
        if not np.isnan(values[:, 0]).all()
    }


def by_class_name(
    names: Sequence[str], metrics: Mapping[str, np.ndarray], totals: Mapping[str, np.ndarray]
) -> dict[str, dict[str, Any]]:
    """A result's `per_class`, from each metric's (classes, 1 + R) and each total's (classes,)."""
    uses = Counter(names)
    return {
        name if uses[name] == 1 else f"{name} (class {label})": {
            **{key: None if np.isnan(rows[label, 0]) else float(rows[label, 0]) for key, rows in metrics.items()},
            **{key: int(values[label]) for key, values in totals.items()},
        }
        for label, name in enumerate(names)
    }


def noting_unknown_classes(result: Result, predictor: object, total: str) -> Result:
    """If the model has classes of its own, notes those that it lacks among the ones with any `total`."""
    present = [name for name, row in result.per_class.items() if row[total]]
    own = getattr(predictor, "classes", [])
    if not (unknown := unknown_classes(present, own)):
        return result
    protocol = result.protocol | {"unknown_classes": len(unknown)}
    return replace(result, protocol=protocol, unknown_classes_note=unknown_classes_note(present, own))
