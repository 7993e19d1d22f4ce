"""The trained models that a run learns from. They are neither trained, sharded nor saved."""

from collections.abc import Callable

import torch
from torch import Tensor

from data_pipelines.errors import InputError, first_words
from data_pipelines.preprocess import Preprocess
from vlp.encoders.tower import Normalise, at_size
from vlp.hub.donor import load_donor
from vlp.hub.loading import load_method
from vlp.methods.dual import DualEncoder
from vlp.methods.masked import Beit
from vlp.methods.method import Method
from vlp.methods.supervised import Supervised

_TIMM = "timm:"


def add_teachers(method: Method, name: str | None, device: torch.device) -> None:
    """`name` is the recipe's loss.teacher."""
    if name and isinstance(method, DualEncoder):
        if not isinstance(teacher := load_method(name), DualEncoder):
            raise InputError(f"loss.teacher: {name} is not a dual encoder.")
        method.learn_from(teacher.to(device))
    if name and isinstance(method, Supervised):
        classifier = _timms if name.startswith(_TIMM) else _ours
        method.learn_from(classifier(name, method.settings.classes, device))
    if isinstance(method, Beit) and (describer := method.settings.objective.feature_model):
        donor = load_donor(describer, "model.objective.feature_model")
        method.describe_with(donor.image.to(device), donor.preprocess.size)


def _ours(name: str, classes: list[str], device: torch.device) -> Callable[[Tensor], Tensor]:
    if not isinstance(teacher := load_method(name), Supervised):
        raise InputError(f"loss.teacher: {name} is not a supervised model. One of timm's is named {_TIMM}NAME.")
    known = teacher.to(device).eval().requires_grad_(False).settings.classes
    if unknown := [one for one in classes if one not in known]:
        raise InputError(f"loss.teacher: {name} does not know the class {unknown[0]!r}.")
    columns = torch.tensor(range(len(known)) if known == classes else [*map(known.index, classes)], device=device)
    return lambda images: teacher.logits(at_size(images, teacher.preprocess.size))[:, columns]


def _timms(name: str, classes: list[str], device: torch.device) -> Callable[[Tensor], Tensor]:
    """Its classes have no names, so they are taken to be the data's, in order."""
    import timm

    if ":" in (own := name.removeprefix(_TIMM)):
        raise InputError(f"loss.teacher: timm has no model {own!r}.")
    try:
        network = timm.create_model(own, pretrained=True).to(device).eval().requires_grad_(False)
    except Exception as error:  # The Hub client's errors share no narrower base.
        raise InputError(f"loss.teacher: cannot load {name}: {first_words(error)}") from error
    if network.num_classes != len(classes):
        raise InputError(f"loss.teacher: {name} has {network.num_classes:,} classes, and the data {len(classes):,}.")
    usual = network.pretrained_cfg
    normalise = Normalise(Preprocess(mean=usual["mean"], std=usual["std"])).to(device)
    return lambda images: network(normalise(at_size(images, usual["input_size"][1])).permute(0, 3, 1, 2))
