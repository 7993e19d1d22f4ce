"""Models of the transformers library as towers."""

from typing import Any

from torch import Tensor

from data_pipelines.batch import Tokens
from data_pipelines.errors import InputError, first_words
from data_pipelines.preprocess import Preprocess
from vlp.encoders.attention import Grid
from vlp.encoders.settings import TransformersSettings
from vlp.encoders.tower import Normalise, Tower


class _TransformersTower(Tower):
    def __init__(self, key: str, arguments: dict[str, Any]) -> None:
        import transformers

        super().__init__()
        if (model_type := arguments.pop("model_type", None)) not in transformers.CONFIG_MAPPING:
            raise InputError(f"{key}.model_type: transformers has no model type {model_type!r}.")
        usual = transformers.AutoConfig.for_model(model_type)
        # An attention implementation can name code on the Hub, and loading a model never runs code from it.
        if unknown := [name for name in arguments if not hasattr(usual, name) or "_implementation" in name]:
            raise InputError(f"{key}.{unknown[0]} is not a setting of {model_type}.")
        try:
            self.config = transformers.AutoConfig.for_model(model_type, **arguments)
            if type(usual) in transformers.MODEL_MAPPING:
                network = transformers.AutoModel.from_config(self.config, trust_remote_code=False)
            else:  # ALIGN's towers, for example, have classes but no entry there.
                network = getattr(transformers, type(usual).__name__.removesuffix("Config") + "Model")(self.config)
        except Exception as error:  # Each model type checks its settings in its own way.
            raise InputError(f"{key}: {first_words(error)}") from error
        self.network = network.encoder if getattr(self.config, "is_encoder_decoder", False) else network

    def recompute_activations(self) -> None:
        try:  # transformers 5.17 has only the older name.
            getattr(self.network, "activation_checkpointing_enable", self.network.gradient_checkpointing_enable)()
        except ValueError as error:
            raise InputError(f"{self.config.model_type} cannot use train.activation_checkpointing.") from error


class TransformersImageTower(_TransformersTower):
    def __init__(self, settings: TransformersSettings, preprocess: Preprocess) -> None:
        super().__init__("model.image.config", dict(settings.config))
        self.normalise = Normalise(preprocess)
        if self.config.model_type == "align_vision_model":  # It pools its last block, whatever `hidden_dim` says.
            self.width = self.network.encoder.blocks[-1].projection.project_conv.out_channels
        else:
            self.width = getattr(self.config, "hidden_size", None) or self.config.hidden_sizes[-1]

    def forward(self, images: Tensor) -> Tensor:
        pixels = self.normalise(images).to(next(self.network.parameters()).dtype).permute(0, 3, 1, 2)
        return self.network(pixel_values=pixels).pooler_output.flatten(1)


class TransformersTextTower(_TransformersTower):
    def __init__(self, settings: TransformersSettings, vocabulary: int, length: int) -> None:
        super().__init__("model.text.config", {"vocab_size": vocabulary, **settings.config})
        if self.config.vocab_size < vocabulary:
            raise InputError(f"model.text.config.vocab_size is below the tokenizer's {vocabulary:,}.")
        if length > getattr(self.config, "max_position_embeddings", length):
            raise InputError(f"model.tokenizer.length is {length}, past model.text.config.max_position_embeddings.")
        if settings.pool != "pooler" and hasattr(self.network, "pooler"):  # A weight without a gradient stalls DDP.
            self.network.pooler = None
        self.width = self.config.hidden_size
        self.pool = settings.pool

    def forward(self, tokens: Tokens) -> Tensor:
        grid = Grid.of(tokens)
        return self.padded(grid.padded(tokens.ids), grid.filled)

    def padded(self, ids: Tensor, filled: Tensor) -> Tensor:
        """As `forward`, for two (B, length) that are padded on the right."""
        output = self.network(input_ids=ids, attention_mask=filled)
        if self.pool == "mean":
            return (output.last_hidden_state * filled[..., None]).sum(1) / filled.sum(1, keepdim=True)
        pooled = output.get("pooler_output") if self.pool == "pooler" else None
        return output.last_hidden_state[:, 0] if pooled is None else pooled


class TransformersTextTokens(TransformersTextTower):
    """Gives (B, longest, width). What lies past a text's end is meaningless."""

    def padded(self, ids: Tensor, filled: Tensor) -> Tensor:
        return self.network(input_ids=ids, attention_mask=filled).last_hidden_state
