"""A fusion model's passes over one image and padded texts. The packed ones index on the host, and cannot be traced."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from vlp.encoders.attention import Layout
from vlp.families.fusion.encoder.transformer import SingleStream
from vlp.families.fusion.generative import GenerativeModel
from vlp.families.fusion.model import FusionModel
from vlp.hub.onnx.inputs import known_ids


def embed_image(module: FusionModel, second: bool = False, **inputs: Tensor) -> tuple[Tensor, Tensor, int]:
    """From the arguments of `of_one_image` and any (T,) `tag_ids`.

    Returns the (N + T, width) image and tag tokens, the (width,) vector that is added to each word, and N.
    """
    tag_ids = inputs.pop("tag_ids", None)
    tokens = module.image.of_one_image(**inputs)  # type: ignore[operator]
    if module.modalities is not None:
        tokens = tokens + module.modalities.weight[2 if second else 1]
    count = tokens.shape[0]
    whole_image = tokens.mean(0) if module.adds_whole_image else tokens.new_zeros(tokens.shape[1])
    if tag_ids is not None:
        tokens = torch.cat([tokens, _embed_text(module, tag_ids, segment=1) + whole_image])
    return tokens, whole_image, count


def text_states(module: FusionModel, image: tuple[Tensor, Tensor, int], ids: Tensor, token_mask: Tensor) -> Tensor:
    """The (B, L, width) outputs for (B, L) texts that are padded on the right, each read with the embedded image."""
    prefix, whole_image, count = image
    texts, length = ids.shape
    x = torch.cat([prefix.expand(texts, -1, -1), _embed_text(module, ids) + whole_image], 1)
    mask = pad(token_mask, (prefix.shape[0], 0), value=1)[:, None, None] > 0
    if isinstance(module.fusion, SingleStream):
        x = module.fusion.stack(x.flatten(0, 1), Layout(texts, attention_mask=mask))
    else:  # The tags belong to the text stream.
        layouts = Layout(texts), Layout(texts, attention_mask=mask[..., count:])
        _, x = module.fusion.both_streams(x[:, :count].flatten(0, 1), x[:, count:].flatten(0, 1), *layouts)
    return x.unflatten(0, (texts, -1))[:, -length:]


def caption_context(module: GenerativeModel, image: tuple[Tensor, Tensor, int]) -> tuple[Tensor, Tensor]:
    """What every step reads of the image: (layers, 2, heads, tokens, D) keys and values, and `whole_image`."""
    prefix, whole_image, _ = image
    if module.decoder is None:
        recorder = _Recorder()
        module.fusion.stack(prefix, recorder)
        return torch.stack(recorder.layers), whole_image
    start = _embed_text(module, torch.full((1,), module.special_tokens.start)) + whole_image
    encoded = module.fusion.stack(torch.cat([prefix, start]), Layout(1))
    layers = [torch.stack(cross.qkv(encoded)[1:]).transpose(1, 2) for cross in module.decoder.cross]  # type: ignore[operator]
    return torch.stack(layers), torch.zeros_like(whole_image)


def next_token_logits(module: GenerativeModel, keys_values: Tensor, whole_image: Tensor, input_ids: Tensor) -> Tensor:
    """(vocabulary,) logits after the (L,) tokens so far. Tokens that beam search bans have minus infinity."""
    special, layers = module.special_tokens, iter(keys_values.unbind())
    if module.decoder is None:
        x = _embed_text(module, pad(input_ids, (0, 1), value=special.mask)) + whole_image
        x = module.fusion.stack(x, _WithContext(layers, attends_to_text=True))
    else:
        x = _embed_text(module, input_ids) + whole_image
        x = module.decoder(x, Layout(1, causal=True), x, _WithContext(layers, attends_to_text=False))
    logits = module.predict("words", x[-1:])[0]
    tokens = torch.arange(logits.shape[0])
    is_first = torch.ones_like(input_ids).sum() == 1
    banned = (tokens[:, None] == torch.tensor(special.others)).any(1) | (is_first & (tokens == special.end))
    return logits.masked_fill(banned, -torch.inf)


def _embed_text(module: FusionModel, ids: Tensor, segment: int = 0) -> Tensor:
    """(..., L) to (..., L, width)."""
    positions = torch.arange(ids.shape[-1]).expand_as(ids)
    return module.embed_words(torch.stack([known_ids(module, ids), positions, torch.full_like(ids, segment)]))


class _Recorder:
    """Full attention within one sequence, which keeps each layer's (2, heads, tokens, D) keys and values."""

    def __init__(self) -> None:
        self.layers: list[Tensor] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, query_layout: Layout | None = None) -> Tensor:
        self.layers.append(torch.stack([key, value]).transpose(1, 2))
        return Layout(1).attend(query, key, value)


class _WithContext:
    """Attention to each layer's recorded keys and values, and perhaps causally to the text itself."""

    def __init__(self, layers: Iterator[Tensor], attends_to_text: bool) -> None:
        self._layers, self._attends_to_text = layers, attends_to_text

    def attend(self, query: Tensor, key: Tensor, value: Tensor, query_layout: Layout | None = None) -> Tensor:
        pairs, mask = next(self._layers), None
        if self._attends_to_text:
            recorded = pairs.shape[2]
            pairs = torch.cat([pairs, torch.stack([key, value]).transpose(1, 2)], 2)
            mask = torch.arange(pairs.shape[2]) <= recorded + torch.arange(query.shape[0])[:, None]
        return scaled_dot_product_attention(query.transpose(0, 1)[None], pairs[:1], pairs[1:], mask)[0].transpose(0, 1)
