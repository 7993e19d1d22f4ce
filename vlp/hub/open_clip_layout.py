"""The weights of open_clip's `CLIP` class, by our names."""

from collections.abc import Iterator

from vlp.encoders.settings import TextSettings, VitSettings
from vlp.hub.weight_table import SCALAR, TRANSPOSED, Row, convolution, layer
from vlp.methods.settings import DualSettings


def weight_table(settings: DualSettings) -> list[Row]:
    assert isinstance(settings.image, VitSettings) and isinstance(settings.text, TextSettings)
    return [
        Row("image.embed.project.weight", "visual.conv1.weight", convolution(settings.image.patch_size)),
        Row("image.embed.class_token", "visual.class_embedding"),
        Row("image.embed.positions", "visual.positional_embedding"),
        *layer("image.embed.norm", "visual.ln_pre"),
        *_blocks("image.stack", "visual.transformer", settings.image.layers),
        *layer("image.stack.norm", "visual.ln_post"),
        Row("image_projection.weight", "visual.proj", TRANSPOSED),
        Row("text.words.weight", "token_embedding.weight"),
        Row("text.positions.weight", "positional_embedding"),
        *_blocks("text.stack", "transformer", settings.text.layers),
        *layer("text.stack.norm", "ln_final"),
        Row("text_projection.weight", "text_projection", TRANSPOSED),
        Row("log_scale.weight", "logit_scale", SCALAR),
        *([Row("bias.weight", "logit_bias", SCALAR)] if settings.score == "sigmoid" else []),
    ]


def _blocks(our_stack: str, their_stack: str, layers: int) -> Iterator[Row]:
    for depth in range(layers):
        ours, theirs = f"{our_stack}.blocks.{depth}", f"{their_stack}.resblocks.{depth}"
        yield from layer(f"{ours}.norm", f"{theirs}.ln_1")
        yield from (Row(f"{ours}.qkv.{part}", f"{theirs}.attn.in_proj_{part}") for part in ("weight", "bias"))
        yield from layer(f"{ours}.out", f"{theirs}.attn.out_proj")
        yield from layer(f"{ours}.mlp.norm", f"{theirs}.ln_2")
        yield from layer(f"{ours}.mlp.up", f"{theirs}.mlp.c_fc")
        yield from layer(f"{ours}.mlp.down", f"{theirs}.mlp.c_proj")
