"""Fits a model to a run: a fused one's head for each objective, and the sizes that the data decides."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from data_pipelines import answers
from data_pipelines.collection import first_usable, has_field, require_field
from data_pipelines.errors import InputError, UnusableSample
from data_pipelines.progress import track
from data_pipelines.regions import LACKS_REGIONS, Regions
from data_pipelines.sample import Collection, Sample, stored_runs
from vlp import ranks
from vlp.encoders.fusion_settings import PatchSettings, RegionSettings
from vlp.hub.assembly import build
from vlp.hub.donor import load_donor
from vlp.methods.fused import Fused
from vlp.methods.fused_settings import OBJECTIVES, FusedLoss, FusedSettings
from vlp.methods.image_settings import BeitSettings, MaskedSettings, SupervisedSettings
from vlp.methods.method import Method
from vlp.methods.settings import ModelSettings
from vlp.train.recipe import checked
from vlp.train.reporting import say


def fitted_keys(settings: ModelSettings) -> dict[str, Any]:
    """What a run fills in. Its own recipe.yaml has them, and is still the same run."""
    if isinstance(settings, FusedSettings):
        return {"method": True, "predicts": True, "answers": True, "image": {"features", "classes", "detector"}}
    return {"classes": True, "objective": {"code_width"}}


def with_classes(settings: SupervisedSettings, collection: Collection) -> SupervisedSettings:
    require_field(collection, "label", "training")
    if len(collection.classes) < 2:
        raise InputError(
            f"{collection.name} names {len(collection.classes)} classes, and a classifier needs two or more. Put a "
            "classnames.txt, with one name a line, beside the shards."
        )
    return settings.model_copy(update={"classes": list(collection.classes)})


def with_code_width(settings: MaskedSettings) -> MaskedSettings:
    if not isinstance(objective := settings.objective, BeitSettings):
        return settings
    width = None
    if objective.feature_model:
        donor = load_donor(objective.feature_model, "model.objective.feature_model")
        width = donor.image.tried(donor.preprocess.size, donor.image.features)[1].shape[2]
    return settings.model_copy(update={"objective": objective.model_copy(update={"code_width": width})})


def fitted(settings: FusedSettings, loss: FusedLoss, collections: Sequence[Collection]) -> FusedSettings:
    """A head that the run would not train is left out: it would go stale, and then give nonsense."""
    _check_objectives(settings, loss)
    changes: dict[str, Any] = {
        "method": "generative" if loss.captions else "fused",
        "decoder_layers": settings.decoder_layers if loss.captions else 0,
        "predicts": list(dict.fromkeys(OBJECTIVES[name][0] for name in loss.objectives)),
        "answers": _commonest_answers(collections, loss.most_answers) if loss.answer else [],
    }
    if isinstance(settings.image, RegionSettings):
        changes["image"] = _with_the_datas_regions(settings.image, collections[0])
    return checked(FusedSettings, {**settings.model_dump(), **changes})


def refitted(start: Fused, settings: ModelSettings) -> Method:
    """With the weights of `start`, wherever they still have a place."""
    method, old = build(settings, start.tokenizer, fresh=False), start.state_dict()
    assert isinstance(method, Fused)
    for name, weight in method.state_dict().items():
        if name not in old:
            continue
        if name == "modalities.weight":  # A pair's second picture starts as the first.
            weight.copy_(old[name][[min(row, len(old[name]) - 1) for row in range(len(weight))]])
        elif name.startswith("head.answer.3."):
            rows = {answer: row for row, answer in enumerate(start.settings.answers)}
            kept = {row: rows[answer] for row, answer in enumerate(method.settings.answers) if answer in rows}
            weight[list(kept)] = old[name][list(kept.values())]
        elif weight.shape == old[name].shape:  # Only the head for another detector's classes can differ.
            weight.copy_(old[name])
    if dropped := [name for name in start.settings.predicts if name not in method.settings.predicts]:
        say(f"This loss does not train the heads for {', '.join(dropped)}, so the result will not have them.")
    return method


def _check_objectives(settings: FusedSettings, loss: FusedLoss) -> None:
    if not loss.objectives:
        raise InputError(f"A fused model needs a weight above 0 for one of loss.{', loss.'.join(OBJECTIVES)}.")
    regions = settings.image if isinstance(settings.image, RegionSettings) else None
    needs = {
        "transport": (loss.matching, "loss.matching"),
        "masked_patches": (isinstance(settings.image, PatchSettings), "an image of the kind `patches`"),
        "tag_pollution": (regions and regions.tags, "regions with model.image.tags"),
        **{name: (regions, "an image of the kind `regions`") for name in OBJECTIVES if name.startswith("region")},
    }
    for name, (met, what) in needs.items():
        if getattr(loss, name) and not met:
            raise InputError(f"loss.{name} needs {what}.")
    if loss.matching_share < 1 and not loss.masked_words:
        raise InputError("loss.matching_share needs loss.masked_words, for the other samples to train on.")
    if loss.negatives == "hard" and not loss.matching:
        raise InputError("loss.negatives=hard needs loss.matching.")


def _with_the_datas_regions(image: RegionSettings, collection: Collection) -> RegionSettings:
    def read(sample: Sample) -> Regions:
        if not (regions := Regions.from_bytes(sample.regions)).tags and image.tags:
            raise UnusableSample("no tags", "model.image.tags needs the names of their classes")
        return regions

    regions = first_usable(collection, read, LACKS_REGIONS)
    if image.features not in (0, width := regions.features.shape[1]):
        raise InputError(
            f"The regions of {collection.name} have {width} features, and the model takes {image.features}."
        )
    return image.model_copy(update={"features": width, "classes": regions.classes, "detector": regions.detector})


def _commonest_answers(collections: Sequence[Collection], most: int) -> list[str]:
    """One pass over the sources with questions, shared by the ranks."""
    asking = [collection for collection in collections if has_field(collection, "questions")]
    if not asking:
        require_field(collections[0], "questions", "loss.answer")
    runs, counts = [(one, run) for one in asking for run in stored_runs(one)], Counter[str]()
    own = ranks.own_share(len(runs))
    for collection, run in (runs[index] for index in track(own, "Counting answers", len(own), ranks.is_first())):
        for entry in collection.read(*run):
            for query in entry.queries if isinstance(entry, Sample) and entry.has("questions") else ():
                counts.update(answers.candidates(query.answers))
    counts = sum(ranks.collect(counts), Counter())
    kept = sorted(counts, key=lambda answer: (-counts[answer], answer))[:most]
    covered = sum(map(counts.__getitem__, kept)) / counts.total()
    say(f"The model chooses from {len(kept):,} answers, which make up {covered:.1%} of those in the data.")
    return kept
