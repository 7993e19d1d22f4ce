"""Checks a run's data for `data.generated_captions`, and says which captions it will train on."""

from collections import Counter
from collections.abc import Sequence

from data_pipelines.dataset.mapped import MappedDataset
from data_pipelines.dataset.opening import spot_checks
from data_pipelines.dataset.python_data import IterableSamples
from data_pipelines.errors import InputError
from data_pipelines.sample import CaptionKinds, Dataset, Sample, count_by_cause
from vlp.config.schema import Recipe
from vlp.modeling.family import family_of
from vlp.train.logs.reporting import say


def ready_for_mixing(recipe: Recipe, datasets: Sequence[Dataset]) -> list[Dataset]:
    """The run's sources, in a form that its model accepts. Refuses a run on which the key would have no effect."""
    family = family_of(recipe.model)
    needs = family.module.needs
    if not family.needs_annotations or "boxes" in needs or (needs and "captions" not in needs):
        raise InputError(f"{family.description} draws no caption to train on. Remove data.generated_captions.")
    if any(isinstance(dataset, IterableSamples) for dataset in datasets):
        raise InputError("data.generated_captions does not apply to an iterable. Mix the captions inside it.")
    counts = list(map(_count_caption_kinds, datasets))
    if not any(kinds["own and generated"] or kinds["only generated"] for kinds in counts):
        raise InputError(
            f"data.generated_captions is set, but none of the {sum(kinds.total() for kinds in counts):,} samples "
            "checked in data.train has a generated caption. Write some with `vlp caption MODEL DATA --out SHARDS`, "
            "or name their column: data.train='[{path: DATA, generated_caption_columns: [NAME]}]'."
        )
    say(
        f"A sample with both kinds of caption takes a generated one with probability "
        f"{recipe.data.generated_captions:g}. The others take the kind that they have."
    )
    ready = []
    for dataset, kinds in zip(datasets, counts, strict=True):
        say(f"Captions of {kinds.total():,} samples checked in {dataset.name}: {count_by_cause(kinds)}.")
        has_only_generated = kinds["only generated"] and not (kinds["own and generated"] or kinds["only own"])
        if has_only_generated and recipe.data.held_out:
            raise InputError(
                f"{dataset.name} has only generated captions, which are no references to evaluate on. Set "
                "data.held_out=0, and add an `eval` on other data."
            )
        ready.append(_OnlyGeneratedCaptions(dataset) if has_only_generated else dataset)
    return ready


def _count_caption_kinds(dataset: Dataset) -> Counter[CaptionKinds]:
    """Of up to 256 samples from all over the data set."""
    return Counter(entry.caption_kinds for _, entry in spot_checks(dataset) if isinstance(entry, Sample))


class _OnlyGeneratedCaptions(MappedDataset):
    """Generated captions stand in for the missing ones, so that a model's checks accept the data."""

    def _map(self, sample: Sample, part: int, place: int) -> Sample:
        return sample.with_generated_captions() if sample.caption_kinds == "only generated" else sample
