"""Any timm model as the image tower."""

from torch import Tensor

from data_pipelines.errors import InputError
from data_pipelines.preprocess import Preprocess
from vlp.encoders.settings import TimmSettings
from vlp.encoders.tower import Normalise, Tower


class TimmTower(Tower):
    def __init__(self, settings: TimmSettings, preprocess: Preprocess, fresh: bool) -> None:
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
        self.network = timm.create_model(settings.name, settings.pretrained and fresh, num_classes=0, **sized)
        self.width = getattr(self.network, "head_hidden_size", self.network.num_features)

    def recompute_activations(self) -> None:
        try:
            self.network.set_grad_checkpointing(True)
        except (AssertionError, AttributeError) as error:
            raise InputError("This timm model cannot use train.activation_checkpointing.") from error

    def forward(self, images: Tensor) -> Tensor:
        dtype = next(self.network.parameters()).dtype
        return self.network(self.normalise(images).to(dtype).permute(0, 3, 1, 2))
