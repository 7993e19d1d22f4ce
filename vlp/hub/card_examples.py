"""A few lines that use a model in each library, for its card. They read `photo.jpg`."""

from vlp.encoders.fusion_settings import RegionSettings
from vlp.hub.export_check import Exported
from vlp.hub.privacy import public_settings
from vlp.methods.image_settings import ImageSettings
from vlp.methods.method import Method

_LABELS = '["a cat", "a dog"]'
# By preference.
_FUSED_USES = {
    "answer": ("visual-question-answering", 'answer("photo.jpg", "what is this?")'),
    "captions": ("image-to-text", 'caption("photo.jpg")'),
    "matching": ("zero-shot-image-classification", 'classify("photo.jpg", ["cat", "dog"])'),
}
_OPEN_CLIP = """
import open_clip
from PIL import Image
{imports}
model, transform = open_clip.create_model_from_pretrained({name!r})
photo = Image.open("photo.jpg")
pixels = {pixels}
image = model.eval().encode_image(pixels, normalize=True)
texts = model.encode_text(open_clip.get_tokenizer({name!r})({labels}), normalize=True)
print(({logits}).{score})
"""
_ONNX = """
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
_VILT = """
from PIL import Image
from transformers import ViltProcessor, {model}

inputs = ViltProcessor.from_pretrained({name!r})(Image.open("photo.jpg"), "what is this?", return_tensors="pt")
{pair}print({model}.from_pretrained({name!r})(**inputs).logits)
"""
_TWICE = 'inputs.update({key: inputs[key][None].repeat_interleave(2, 1) for key in ("pixel_values", "pixel_mask")})\n'


def pipeline_tag(method: Method) -> str:
    return _use(method)[0]


def example(method: Method, library: str, repository: str | None, exported: Exported) -> str:
    name, (tag, call), score = repository or ".", _use(method), getattr(method.settings, "score", "")
    if library == "vlp":
        return f"import vlp\n\nmodel = vlp.load({name!r})\n" + f"print(model.{call})" * bool(call)
    if library == "open_clip":
        return _open_clip_example(repository, score, own_transform=method.preprocess.like == "open_clip")
    if library == "onnx":
        return _ONNX.format(folder=f"snapshot_download({name!r})" if repository else '"."', labels=_LABELS, score=score)
    if (model := exported.classes[0]).startswith("Vilt"):
        return _VILT.format(model=model, name=name, pair=_TWICE * ("Images" in model))
    assert not isinstance(method.settings, ImageSettings)
    length = method.settings.tokenizer.length  # The pipeline pads SigLIP's texts to 64 unless it is told.
    options = f', tokenizer_kwargs={{"max_length": {length}}}' * (model.startswith("Siglip") and length != 64)
    run = f'print(model("photo.jpg", candidate_labels={_LABELS}{options}))'
    return f"from transformers import pipeline\n\nmodel = pipeline({tag!r}, {name!r})\n{run}"


def _open_clip_example(repository: str | None, score: str, own_transform: bool) -> str:
    processor = f'AutoImageProcessor.from_pretrained({repository or "."!r})(photo, return_tensors="pt")["pixel_values"]'
    return _OPEN_CLIP.format(
        imports="from transformers import AutoImageProcessor\n" * (not own_transform),
        name=f"hf-hub:{repository}" if repository else "local-dir:.",
        pixels="transform(photo)[None]" if own_transform else f"{processor}  # `transform` rounds otherwise.",
        labels=_LABELS,
        logits="model.logit_scale.exp() * image @ texts.T" + " + model.logit_bias" * (score == "sigmoid"),
        score="sigmoid()" if score == "sigmoid" else "softmax(1)",
    )


def _use(method: Method) -> tuple[str, str]:
    """The Hub's name for the model's task, and our call for it, if there is one."""
    settings = method.settings
    if settings.method == "dual":
        return _FUSED_USES["matching"]
    if settings.method == "grounded":
        return "zero-shot-object-detection", f'ground("photo.jpg", {_LABELS})'
    if settings.method == "supervised":
        return "image-classification", f'classify("photo.jpg", {settings.classes[:2]!r})'
    if isinstance(settings, ImageSettings):
        return "image-feature-extraction", 'embed_images("photo.jpg")'
    tag, call = next(
        (use for head, use in _FUSED_USES.items() if head in settings.predicts), ("feature-extraction", "")
    )
    blind = isinstance(settings.image, RegionSettings) and not public_settings(settings)["image"]["detector"]
    return tag, "" if blind else call
