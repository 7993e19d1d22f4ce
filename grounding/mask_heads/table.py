"""The kinds of mask head that a recipe can name. To add one, write its file and list its settings here."""

from typing import Annotated

from pydantic import Field

from grounding.mask_heads.attention_maps import AttentionMaskSettings
from grounding.mask_heads.dual_path import DualPathMaskSettings
from grounding.mask_heads.dynamic import DynamicMaskSettings
from grounding.mask_heads.embeddings import EmbeddingMaskSettings
from grounding.mask_heads.vectors import DctMaskSettings, PcaMaskSettings

AnyMaskHeadSettings = Annotated[
    EmbeddingMaskSettings
    | AttentionMaskSettings
    | DynamicMaskSettings
    | DctMaskSettings
    | PcaMaskSettings
    | DualPathMaskSettings,
    Field(discriminator="kind"),
]
