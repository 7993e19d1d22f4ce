"""Any timm model as the image tower."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Self

from torch import Tensor, nn

from data_pipelines.errors import InputError, first_words
from data_pipelines.preprocess import Preprocess
from vlp.encoders.settings import TimmNetwork
from vlp.encoders.tower import Normalise, Tower, at_stride


class TimmTower(Tower):
    def __init__(self, settings: TimmNetwork, preprocess: Preprocess, fresh: bool) -> None:
        """`fresh` is false when saved weights will follow, so that no pretrained ones are fetched."""
        import timm

        super().__init__()
        if ":" in settings.name or not timm.is_model(settings.name):
            raise InputError(f"model.image.name: timm has no model {settings.name!r}.")
        try:
            usual = timm.get_pretrained_cfg(settings.name)
        except RuntimeError as error:
            raise InputError(f"model.image.name: {error}") from error
        sized = {"img_size": preprocess.size} if usual and usual.fixed_input_size else {}
        self.normalise = Normalise(preprocess)
        try:
            self.network = timm.create_model(settings.name, settings.pretrained and fresh, num_classes=0, **sized)
        except Exception as error:  # The Hub client's errors share no narrower base.
            raise InputError(f"model.image: cannot load timm's {settings.name}: {first_words(error)}") from error
        self.width = getattr(self.network, "head_hidden_size", self.network.num_features)
        self.frozen_statistics = settings.frozen_statistics

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules() if self.frozen_statistics else ():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def recompute_activations(self) -> None:
        try:
            self.network.set_grad_checkpointing(True)
        except (AssertionError, AttributeError) as error:
            raise InputError("This timm model cannot use train.activation_checkpointing.") from error

    def forward(self, images: Tensor) -> Tensor:
        dtype = next(self.network.parameters()).dtype
        return self.network(self.normalise(images).to(dtype).permute(0, 3, 1, 2))


class TimmMaps(TimmTower):
    """Gives a (B, H, W, channels) map for each stride, from the deepest stage whose own stride is nearest."""

    def __init__(self, settings: TimmNetwork, preprocess: Preprocess, fresh: bool, strides: Sequence[int]) -> None:
        super().__init__(settings, preprocess, fresh)
        try:
            stages = self.network.feature_info
            self.strides, deepest_first = strides, range(len(stages))[::-1]
            self.stages = [min(deepest_first, key=lambda n: abs(math.log(stages[n]["reduction"] / s))) for s in strides]
            self.channels = [stages[stage]["num_chs"] for stage in self.stages]
            # Counted from the end: some models number their stem as a stage here, but not in `feature_info`.
            kept = self.network.prune_intermediate_layers([n - len(stages) for n in sorted(set(self.stages))], True)
        except (AttributeError, AssertionError, TypeError) as error:
            raise InputError(f"timm's {settings.name} gives no feature maps: {first_words(error)}") from error
        # In the place of `forward`, because ZeRO-3 gathers a module's own weights only when it is called.
        self.network.forward = partial(self.network.forward_intermediates, indices=kept, intermediates_only=True)

    def forward(self, images: Tensor) -> list[Tensor]:  # type: ignore[override]
        maps = dict(zip(sorted(set(self.stages)), super().forward(images), strict=True))
        wanted = zip(self.stages, self.strides, strict=True)
        return [at_stride(maps[stage].permute(0, 2, 3, 1), images.shape[1], stride) for stage, stride in wanted]
