"""Writes a dual encoder's towers as two ONNX graphs, with transformers' processor, and checks them in onnxruntime."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from data_pipelines.extras import require_extra
from vlp.families.contrastive.export_check import require_same_vectors
from vlp.families.contrastive.model import DualEncoder
from vlp.hub.export_check import EXAMPLE_LABELS, Exported, refusal, resizing_like
from vlp.hub.onnx.tracing import OnnxSession, trace
from vlp.hub.transformers.export_inputs import as_levels, cleaning_notes, image_processor_of, tokenizer_of
from vlp.hub.transformers.writing import their_inputs

IMAGE_NAME, TEXT_NAME, SCORING_NAME = "image_model.onnx", "text_model.onnx", "scoring.json"

_EXAMPLE = """
import json

import onnxruntime
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoImageProcessor, AutoTokenizer

folder = {folder}
pixels = AutoImageProcessor.from_pretrained(folder)(Image.open("photo.jpg"), return_tensors="np")
words = AutoTokenizer.from_pretrained(folder)({labels}, padding="max_length", truncation=True, return_tensors="np")
(image,) = onnxruntime.InferenceSession(f"{{folder}}/image_model.onnx").run(None, dict(pixels))
(texts,) = onnxruntime.InferenceSession(f"{{folder}}/text_model.onnx").run(None, dict(words))
with open(f"{{folder}}/scoring.json") as file:
    scoring = json.load(file)
print(scoring["scale"] * image @ texts.T + scoring["bias"])  # Logits, for a {score}.
"""


class _ImageGraph(nn.Module):
    def __init__(self, module: DualEncoder) -> None:
        super().__init__()
        self.module = module

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.module.encode_image(as_levels(pixel_values, self.module.preprocess))


class _TextGraph(nn.Module):
    def __init__(self, module: DualEncoder) -> None:
        super().__init__()
        self.text, self.projection = module.text, module.text_projection

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        token_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return normalize(self.projection(self.text.padded(input_ids, token_mask > 0)), dim=1)  # type: ignore[operator]


def write(module: DualEncoder, folder: Path, repository: str | None) -> Exported:
    require_extra("onnx", "Exporting to ONNX")
    if module.preprocess.patch_size:
        raise refusal("ONNX", "its images have no fixed size")
    for part in (tokenizer_of(module), image_processor_of(module)):
        part.save_pretrained(folder)
    scale = float(module.scale())
    bias = 0.0 if module.bias is None else float(module.bias())
    scoring = {"score": module.settings.score, "scale": scale, "bias": bias}
    (folder / SCORING_NAME).write_text(json.dumps(scoring, indent=1), encoding="utf-8")
    inputs = their_inputs(module, folder)
    pixels = {"pixel_values": inputs.pop("pixel_values")}
    length = module.settings.tokenizer.length
    tokens = {name: nn.functional.pad(rows, (0, length - rows.shape[1])) for name, rows in inputs.items()}
    image = _exported(_ImageGraph(module), pixels, "image_embeds", folder / IMAGE_NAME)
    texts = _exported(_TextGraph(module), tokens, "text_embeds", folder / TEXT_NAME)
    preprocess, notes = resizing_like(module.preprocess, "transformers")
    require_same_vectors("onnxruntime", module, preprocess, image, texts, scale * image @ texts.T + bias)
    source = f"snapshot_download({repository!r})" if repository else '"."'
    example = _EXAMPLE.format(folder=source, labels=EXAMPLE_LABELS, score=module.settings.score)
    return Exported(notes=notes + cleaning_notes(module), example=example)


def _exported(graph: nn.Module, inputs: dict[str, Tensor], output: str, path: Path) -> Tensor:
    """What onnxruntime makes of `inputs`. The graph is traced at another batch size, to show that it is not fixed."""
    examples = {name: rows[:1].repeat_interleave(5, 0) for name, rows in inputs.items()}
    trace(graph, graph.forward, examples, {name: {0: "batch"} for name in inputs}, [output]).save(path)
    return OnnxSession(path)(inputs)[output]
