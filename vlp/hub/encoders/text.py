"""A published text encoder of transformers or sentence-transformers as settings: its tower and its tokenizer."""

from typing import Any, NamedTuple

from vlp.config.recipe_files import Tree
from vlp.encoders.adapters.transformers_towers import has_decoder
from vlp.encoders.settings import TokenizerSettings
from vlp.encoders.tokenizer import HubTokenizer
from vlp.hub.encoders import sentence_transformers
from vlp.hub.encoders.files import config_folder, empty_encoder, read_json, source_of
from vlp.hub.transformers.authors_preprocessing import authors_text_rule
from vlp.hub.transformers.files import LONGEST_TEXT, plain_config
from vlp.quiet import quiet_transformers

_TOWERS_OF_DUAL_ENCODERS = {"clip_text_model": "clip", "siglip_text_model": "siglip", "siglip2_text_model": "siglip2"}


class TextEncoder(NamedTuple):
    """The `model.text` and `model.tokenizer` sections of a published encoder."""

    tower: Tree
    tokenizer: Tree


@quiet_transformers()
def read_text_encoder(name: str, pooled: bool) -> TextEncoder:
    """`name` is a Hub name or a folder. Without `pooled`, the model reads every token's vector."""
    folder, source = config_folder(name), source_of(name)
    modules = sentence_transformers.read_modules(folder, name) if pooled else None
    network = empty_encoder(folder, name, "text")
    config = network.config
    tower = {"kind": "transformers", "pretrained": source, "config": plain_config(config)}
    limits = (read_json(folder / "tokenizer_config.json").get("model_max_length"), _positions(network), LONGEST_TEXT)
    tokens = TokenizerSettings(name=source, length=min(filter(None, limits)))
    if not pooled:
        return TextEncoder(tower, tokens.model_dump())
    if modules:
        length = min(modules.length, _positions(network) or modules.length) if modules.length else tokens.length
        changes = {"length": length, "clean": "lower" if modules.lower_case else None}
        return TextEncoder(tower | modules.tower, tokens.model_dump() | changes)
    if model_type := _TOWERS_OF_DUAL_ENCODERS.get(config.model_type):
        tokens = tokens.model_copy(update={"end": "first"} if model_type == "clip" else {"pad": True})
        tokens = authors_text_rule(model_type, tokens, HubTokenizer(tokens, source))
        return TextEncoder(tower | {"pool": "pooler"}, tokens.model_dump())
    return TextEncoder(tower | {"pool": _usual_pooling(network)}, tokens.model_dump())


def _positions(network: Any) -> int | None:
    """The most tokens that it has positions for. RoBERTa's and MPNet's start after the padding token's number."""
    rows = getattr(network.config, "max_position_embeddings", None)
    table = getattr(getattr(network, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    if not rows or rows < 0:
        return None
    return rows if padding is None else rows - padding - 1


def _usual_pooling(network: Any) -> str:
    """For a model that names none: T5 has no class token, and only a decoder's last token has seen the whole text."""
    if has_decoder(network):
        return "mean"
    return "last" if any(getattr(layer, "is_causal", False) for layer in network.modules()) else "first"
