"""What an ONNX export is given: a tokenizer for the `tokenizers` library, the card's first lines, and probe images."""

from pathlib import Path

import numpy as np
import tokenizers
import torch
from PIL import Image
from tokenizers import Regex, normalizers, processors
from torch import Tensor

from data_pipelines.errors import InputError
from data_pipelines.transforms.preprocess import Preprocess
from vlp.encoders.tokenizer import ClipTokenizer, HubTokenizer
from vlp.hub.export_check import probe_image, refusal
from vlp.modeling.module import TrainingModule

MODEL_NAME, TOKENIZER_NAME = "model.onnx", "tokenizer.json"

READ_IMAGE = '''
def read_image(path):
    """Upright, and on white where it is transparent."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))
'''


def program_opening(repository: str | None, modules: list[str], reads_images: bool, tokenizes: bool) -> str:
    """The imports of a card's program, with these standard `modules`, and its `folder`."""
    libraries = ["import numpy as np", "import onnxruntime"]
    if repository:
        libraries.append("from huggingface_hub import snapshot_download")
    if reads_images:
        libraries.append("from PIL import Image, ImageOps")
    if tokenizes:
        libraries.append("from tokenizers import Tokenizer")
    folder = f"snapshot_download({repository!r})" if repository else '"."'
    blocks = ["\n".join(f"import {name}" for name in modules), "\n".join(libraries), f"folder = {folder}\n"]
    return "\n\n".join(filter(None, blocks))


def standalone_tokenizer(module: TrainingModule, cleans: bool) -> tokenizers.Tokenizer:
    """It neither truncates nor pads. It `cleans` a text as `with_offsets` does, or else not at all."""
    ours = module.tokenizer
    if isinstance(ours, ClipTokenizer):
        tokenizer = tokenizers.Tokenizer.from_str(ours.bpe.to_str())
        special = ours.special_tokens()
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace("\u0130", "I"), normalizers.Lowercase()])
        tokenizer.post_processor = processors.TemplateProcessing(
            "start $A end", special_tokens=[("start", special.start), ("end", special.end)]
        )
        return tokenizer
    assert isinstance(ours, HubTokenizer)
    if not ours.theirs.is_fast:
        raise refusal("ONNX", "the `tokenizers` library cannot hold its tokenizer")
    tokenizer = tokenizers.Tokenizer.from_str(ours.theirs.backend_tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if cleans and module.settings.tokenizer_settings.clean == "alphanumeric":
        blanking = normalizers.Replace(Regex(r"[^\p{L}\p{M}\p{N}-]"), " ")
        tokenizer.normalizer = normalizers.Sequence([blanking, *filter(None, [tokenizer.normalizer])])
    return tokenizer


def save_tokenizer(tokenizer: tokenizers.Tokenizer, folder: Path) -> None:
    tokenizer.save(str(folder / TOKENIZER_NAME), pretty=False)


def known_ids(module: TrainingModule, ids: Tensor) -> Tensor:
    """What `HubTokenizer` does after its tokenizer: to tokens that the model lacks, and to ALIGN's separator."""
    if not isinstance(ours := module.tokenizer, HubTokenizer):
        return ids
    if ours.vocabulary < len(ours.theirs):
        ids = ids.where(ids < ours.vocabulary, ours.theirs.unk_token_id or 0)
    if module.settings.tokenizer_settings.end == "blank":
        ids = ids.where(ids != ours.theirs.sep_token_id, ours.theirs.pad_token_id or 0)
    return ids


def probe_images(rule: Preprocess) -> list[Image.Image]:
    """A small wide image, and a tall one that the model must shrink. If the network's input varies, more shapes."""
    sizes = [(rule.size * 3 // 2 + 1, rule.size * 7 // 4)]
    if rule.resize == "keep_ratio":
        sizes += [(rule.size, rule.size), (rule.longest, rule.longest // 3 + 1)]
    return [probe_image(), *(probe_image().resize(size, Image.Resampling.NEAREST) for size in sizes)]


def require_same_pixels(rule: Preprocess, image: Image.Image, theirs: Tensor) -> None:
    """To one level of 255. The rest of a check runs our model on `theirs`, so that no rounding hides a fault."""
    ours = pixels_seen(rule, image)
    if ours.shape != theirs.shape or (ours.int() - theirs.int()).abs().max() > 1:
        raise InputError("The export failed its check: onnxruntime resizes an image differently from us.")


def pixels_seen(rule: Preprocess, image: Image.Image) -> Tensor:
    """(h, w, 3) uint8, as the model sees it."""
    if rule.patch_size:
        return torch.from_numpy(np.array(rule.to_image(rule(image))))
    return rule.unpadded(rule(image), *image.size)
