"""The weights of transformers' DETR, by our names. Its classifier has no counterpart."""

from collections.abc import Collection, Iterator

from grounding.settings import DetrSettings
from vlp.hub.weight_table import Change, Row, layer, renamed

_POINTWISE = Change(lambda kernel: kernel.flatten(1), lambda matrix: matrix[..., None, None])


def weight_table(head: DetrSettings, names: Collection[str]) -> Iterator[Row]:
    """`names` are those of their weights. They are needed for the backbone, which we use as it is."""
    yield from renamed("image.network", "model.backbone.model", names)
    yield Row("head.encoder.project.0.0.weight", "model.input_projection.weight", _POINTWISE)
    yield Row("head.encoder.project.0.0.bias", "model.input_projection.bias")
    yield Row("head.queries.positions", "model.query_position_embeddings.weight")
    yield from layer("head.decoder.norm", "model.decoder.layernorm")
    for depth in range(3):
        yield from layer(f"head.decoder.box.{2 * depth}", f"bbox_predictor.layers.{depth}")
    for stack, layers in (("encoder", head.encoder_layers), ("decoder", head.decoder_layers)):
        attentions = {"attend": "self_attn"} | ({"read": "encoder_attn"} if stack == "decoder" else {})
        parts = {"mlp.up": "mlp.fc1", "mlp.down": "mlp.fc2", "mlp.norm": "final_layer_norm"}
        for ours, theirs in attentions.items():
            parts |= {f"{ours}.{part}": f"{theirs}.{part[0]}_proj" for part in ("query", "key", "value", "out")}
            parts[f"{ours}.norm"] = f"{theirs}_layer_norm"
        for depth in range(layers):
            for ours, theirs in parts.items():
                yield from layer(f"head.{stack}.layers.{depth}.{ours}", f"model.{stack}.layers.{depth}.{theirs}")
