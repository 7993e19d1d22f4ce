"""Says what makes a detector's scores misleading, and how its threshold compares with the best one for the data."""

from collections.abc import Iterator

from data_pipelines.progress import counted
from vlp.evaluation.result import Result

USEFUL_F1 = 0.1
"""Below it, the model is at fault and not its threshold."""
_FAR_IN_F1 = 0.03


def detection_warnings(result: Result) -> Iterator[str]:
    if result.unknown_classes_note:
        yield (
            f"{result.unknown_classes_note} If the data has other names for the model's classes, these scores are too "
            "low: give --class-names the file that the model was trained with."
        )
    if count := result.protocol.get("model_labelled_images"):
        shapes = "masks" if {"miou", "mask_ap", "pq"} & set(result.metrics) else "boxes"
        yield (
            f"The true {shapes} of {counted(count, 'image')} are model-labelled, so the scores measure agreement with "
            f"the model that drew them, and not accuracy. Score on {shapes} that a person has checked."
        )
    if warning := threshold_warning(result):
        yield warning


def threshold_summary(result: Result) -> str | None:
    """None for a task with no F1."""
    if not result.curves:
        return None
    protocol = result.protocol
    origin = ", the model's own" if protocol["threshold"] == protocol["model_threshold"] else ""
    used = f"Precision, recall and F1 are at a threshold of {protocol['threshold']:g}{origin}."
    if result.unknown_classes_note:  # The best threshold for other names would harm the model's own.
        return used
    if protocol["best_threshold"] is None:
        return f"{used} No box is right at any threshold."
    return f"{used} The best F1 on this data is {protocol['best_f1']:.1%}, at {protocol['best_threshold']:g}."


def threshold_warning(result: Result) -> str | None:
    """If the result is at the model's own threshold, and that is far from the best, or if none is of use."""
    protocol, metrics = result.protocol, result.metrics
    if not result.curves or result.unknown_classes_note or protocol["threshold"] != protocol["model_threshold"]:
        return None
    if protocol["best_f1"] < USEFUL_F1:
        return (
            f"No threshold gives a useful F1 on this data: the best is {protocol['best_f1']:.1%}. "
            "Fine-tune the model on it, or try other words for the classes with --class-names."
        )
    if protocol["best_f1"] - metrics["f1"] <= _FAR_IN_F1:
        return None
    own, best = protocol["threshold"], protocol["best_threshold"]
    return (
        f"The model's threshold of {own:g} is too {'low' if own < best else 'high'} for this data: F1 is "
        f"{metrics['f1']:.1%} there, and {protocol['best_f1']:.1%} at {best:g}. Give vlp ground --threshold {best:g}."
    )
