"""Two towers and a contrastive loss: CLIP (Radford et al., 2021), ALIGN (Jia et al., 2021) and SigLIP."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from data_pipelines.batch import Batch, Tokens
from data_pipelines.errors import InputError
from vlp.encoders.open_clip_towers import OpenClipImageTower, OpenClipTextTower
from vlp.encoders.settings import OpenClipSettings, TextSettings, TimmSettings, TowerSettings, VitSettings
from vlp.encoders.text import TextTransformer
from vlp.encoders.timm_tower import TimmTower
from vlp.encoders.tokenizer import HubTokenizer, Tokenizer
from vlp.encoders.tower import Tower
from vlp.encoders.transformers_towers import TransformersImageTower, TransformersTextTower
from vlp.encoders.vit import VisionTransformer
from vlp.methods.method import ExactScalar, Method, Outputs
from vlp.methods.settings import DualSettings, LossSettings
from vlp.objectives.contrastive import positive_pairs, sigmoid_loss, softmax_loss


class DualEncoder(Method):
    needs = frozenset({"captions"})

    def __init__(self, settings: DualSettings, tokenizer: Tokenizer, fresh: bool = True) -> None:
        """`fresh` is false when saved weights will follow."""
        super().__init__()
        self.settings = settings
        self.loss_settings = LossSettings()
        self.preprocess = settings.preprocess
        self.tokenizer = tokenizer
        self.image = _image_tower(settings, fresh)
        if not fresh and isinstance(tokenizer, HubTokenizer):  # SigLIP's has 100 spare tokens that its table lacks.
            tokenizer.vocabulary = min(tokenizer.vocabulary, _table_rows(settings) or tokenizer.vocabulary)
        self.text = _text_tower(settings, tokenizer.vocabulary)
        self.image_projection = _projection("image", settings.image, self.image.width, settings.embed_dim)
        self.text_projection = _projection("text", settings.text, self.text.width, settings.embed_dim)
        self.log_scale = ExactScalar(math.log(settings.scale))
        self.bias = ExactScalar(settings.bias) if settings.score == "sigmoid" else None

    def embed_images(self, images: Tensor) -> Tensor:
        """(B, H, W, 3) uint8 to (B, D) unit vectors in fp32."""
        return normalize(self.image_projection(self.image(images)).float(), dim=1)

    def embed_texts(self, tokens: Tokens) -> Tensor:
        """B texts to (B, D) unit vectors in fp32."""
        return normalize(self.text_projection(self.text(tokens)).float(), dim=1)

    def scale(self) -> Tensor:
        log_scale = self.log_scale()
        if self.settings.max_scale is not None:
            # Mirrored at the limit. ZeRO undoes a clamp of the weight, and a clamp here would leave it no gradient.
            limit = math.log(self.settings.max_scale)
            log_scale = torch.where(log_scale <= limit, log_scale, 2 * limit - log_scale)
        return log_scale.exp()

    def forward(self, batch: Batch) -> Outputs:
        outputs = {"image": self.embed_images(batch.images), "text": self.embed_texts(batch.text)}
        # A copy for each sample, so that these gradients split over micro-batches and ranks as the embeddings' do.
        outputs["scale"] = self.scale().repeat(len(batch.images), 1)
        if self.bias is not None:
            outputs["bias"] = self.bias().repeat(len(batch.images), 1)
        return {**outputs, "identities": batch.identities}

    def batch_loss(self, outputs: Outputs, rows: slice) -> Tensor:
        image, text, scale = outputs["image"], outputs["text"], outputs["scale"][rows]
        positives = positive_pairs(outputs["identities"], rows, self.loss_settings.repeats_as_positives)
        image_to_text = (scale * image[rows]) @ text.T
        if self.settings.score == "sigmoid":
            return sigmoid_loss(image_to_text + outputs["bias"][rows], positives)
        text_to_image, smoothing = (scale * text[rows]) @ image.T, self.loss_settings.label_smoothing
        return (
            softmax_loss(image_to_text, positives, smoothing) + softmax_loss(text_to_image, positives, smoothing)
        ) / 2

    def readings(self, outputs: Outputs) -> dict[str, Tensor]:
        return {name: outputs[name][0, 0] for name in ("scale", "bias") if name in outputs}


def _image_tower(settings: DualSettings, fresh: bool) -> Tower:
    if isinstance(settings.image, VitSettings):
        return VisionTransformer(settings.image, settings.preprocess)
    if isinstance(settings.image, TimmSettings):
        return TimmTower(settings.image, settings.preprocess, fresh)
    if isinstance(settings.image, OpenClipSettings):
        return OpenClipImageTower(settings.image, settings.preprocess, settings.embed_dim)
    return TransformersImageTower(settings.image, settings.preprocess)


def _table_rows(settings: DualSettings) -> int | None:
    text = settings.text
    return text.vocabulary if isinstance(text, TextSettings) else text.config.get("vocab_size")


def _text_tower(settings: DualSettings, vocabulary: int) -> Tower:
    if isinstance(settings.text, TextSettings):
        if (settings.text.vocabulary or vocabulary) < vocabulary:
            raise InputError(f"model.text.vocabulary is below the tokenizer's {vocabulary:,}.")
        return TextTransformer(settings.text, vocabulary, settings.tokenizer.length)
    if isinstance(settings.text, OpenClipSettings):
        return OpenClipTextTower(settings.text, settings.embed_dim)
    return TransformersTextTower(settings.text, vocabulary, settings.tokenizer.length)


def _projection(name: str, settings: TowerSettings, width: int, embed_dim: int) -> nn.Module:
    if settings.projection == "none":
        if width != embed_dim:
            raise InputError(f"model.{name}.projection is none, so model.embed_dim must be the tower's width, {width}.")
        return nn.Identity()
    if settings.projection == "mlp":
        hidden = (width + embed_dim) // 2
        return nn.Sequential(nn.Linear(width, hidden, bias=False), nn.GELU(), nn.Linear(hidden, embed_dim, bias=False))
    projection = nn.Linear(width, embed_dim, bias=settings.projection == "affine")
    nn.init.normal_(projection.weight, std=width**-0.5)
    return projection
