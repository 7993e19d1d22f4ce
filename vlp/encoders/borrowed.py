"""Towers from other libraries: any timm image model, and transformers' text encoders."""

from torch import Tensor

from data_pipelines.batch import Tokens
from data_pipelines.errors import InputError
from data_pipelines.transforms import Preprocess
from vlp.encoders.attention import Grid
from vlp.encoders.settings import TimmSettings, TransformersSettings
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


class TransformersTower(Tower):
    def __init__(self, settings: TransformersSettings, vocabulary: int, length: int) -> None:
        from transformers import CONFIG_MAPPING, AutoConfig, AutoModel

        super().__init__()
        arguments = {"vocab_size": vocabulary, **settings.config}
        if (model_type := arguments.pop("model_type", None)) not in CONFIG_MAPPING:
            raise InputError(f"model.text.config.model_type: transformers has no model type {model_type!r}.")
        # An attention implementation can name code on the Hub, and loading a model never runs code from it.
        arguments = {key: value for key, value in arguments.items() if "_implementation" not in key}
        usual = AutoConfig.for_model(model_type)
        if unknown := [key for key in arguments if not hasattr(usual, key)]:
            raise InputError(f"model.text.config.{unknown[0]} is not a setting of {model_type}.")
        try:
            config = AutoConfig.for_model(model_type, **arguments)
            self.network = AutoModel.from_config(config, trust_remote_code=False)
        except Exception as error:  # Each model type checks its settings in its own way.
            raise InputError(f"model.text.config: {' '.join(str(error).split())[:400]}") from error
        if config.vocab_size < vocabulary:
            raise InputError(f"model.text.config.vocab_size is below the tokenizer's {vocabulary:,}.")
        if length > getattr(config, "max_position_embeddings", length):
            raise InputError(f"model.tokenizer.length is {length}, past model.text.config.max_position_embeddings.")
        if hasattr(self.network, "pooler"):  # Unused, and a weight without a gradient stalls DDP.
            self.network.pooler = None
        self.width = config.hidden_size
        self.pool = settings.pool

    def recompute_activations(self) -> None:
        # transformers 5.17 has only the older name.
        enable = getattr(self.network, "activation_checkpointing_enable", self.network.gradient_checkpointing_enable)
        enable()

    def forward(self, tokens: Tokens) -> Tensor:
        grid = Grid.of(tokens)
        ids = tokens.ids[grid.tokens].view_as(grid.filled)
        states = self.network(input_ids=ids, attention_mask=grid.filled).last_hidden_state
        if self.pool == "first":
            return states[:, 0]
        return (states * grid.filled[..., None]).sum(1) / grid.filled.sum(1, keepdim=True)
