"""The classifier that a supervised run distils from. It is neither trained, sharded nor saved."""

from typing import Any

import torch
from torch import Tensor, nn

from data_pipelines.errors import InputError, first_words
from data_pipelines.transforms.preprocess import Preprocess
from vlp.encoders.tower import Normalise, Tower, at_size
from vlp.families.supervised.settings import SupervisedSettings
from vlp.hub.loading import load_module

_TIMM = "timm:"


class _OurClassifier(Tower):
    def __init__(self, classifier: Any, columns: Tensor) -> None:
        super().__init__()
        self.classifier, self.settings = classifier, classifier.settings
        self.columns = nn.Buffer(columns)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier.logits(at_size(images, self.classifier.preprocess.size))[:, self.columns]


class _TimmClassifier(Tower):
    def __init__(self, network: nn.Module, normalise: Normalise, size: int) -> None:
        super().__init__()
        self.network, self.normalise, self.size = network, normalise, size

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalise(at_size(images, self.size)).permute(0, 3, 1, 2))


def load_teacher(name: str, classes: list[str], device: torch.device) -> Tower:
    """From (B, H, H, 3) uint8 to (B, classes) logits. `name` is the recipe's loss.teacher."""
    return (_timms if name.startswith(_TIMM) else _ours)(name, classes, device)


def _ours(name: str, classes: list[str], device: torch.device) -> Tower:
    teacher: Any = load_module(name)
    if not isinstance(teacher.settings, SupervisedSettings):
        raise InputError(f"loss.teacher: {name} is not a supervised model. One of timm's is named {_TIMM}NAME.")
    known = teacher.to(device).eval().requires_grad_(False).settings.classes
    if unknown := [label for label in classes if label not in known]:
        raise InputError(f"loss.teacher: {name} does not know the class {unknown[0]!r}.")
    columns = torch.tensor(range(len(known)) if known == classes else [*map(known.index, classes)], device=device)
    return _OurClassifier(teacher, columns).eval()


def _timms(name: str, classes: list[str], device: torch.device) -> Tower:
    """Its classes have no names, so they are taken to be the data's, in order."""
    import timm

    timm_name = name.removeprefix(_TIMM)
    if ":" in timm_name:
        raise InputError(f"loss.teacher: timm has no model {timm_name!r}.")
    try:
        network = timm.create_model(timm_name, pretrained=True).to(device).eval().requires_grad_(False)
    except Exception as error:  # The Hub client's errors share no narrower base.
        raise InputError(f"loss.teacher: cannot load {name}: {first_words(error)}") from error
    if network.num_classes != len(classes):
        raise InputError(f"loss.teacher: {name} has {network.num_classes:,} classes, and the data {len(classes):,}.")
    config = network.pretrained_cfg
    normalise = Normalise(Preprocess(mean=config["mean"], std=config["std"])).to(device)
    return _TimmClassifier(network, normalise, config["input_size"][1]).eval()
