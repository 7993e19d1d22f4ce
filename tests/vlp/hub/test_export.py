"""Each export checks itself against its library. These tests see that it gets there, and that the check can fail."""

import pytest
import torch
from transformers import SiglipImageProcessor

import vlp as library
from tests.support import foreign, runs
from tests.support.files import jpeg
from vlp.hub.transformers import writing
from vlp.train.setup import starting_module

SIGLIP = (
    *runs.SIGMOID,
    "model={embed_dim: 27, tokenizer: {pad: true}, preprocess: {resize: squash}}",
    "model.image={projection: none, norm_eps: 1.0e-6, activation: gelu_tanh, mlp_ratio: 2.3}",
    "model.text.projection=affine",
)
OWN = {
    "clip": ("model.scale=99",),
    "siglip": SIGLIP,
    "borrowed": (runs.CONVOLUTIONAL, runs.BERT),
    "unpadded": runs.SIGMOID,
}


def source(folder, kind):
    library_name, name = kind.split(":")
    if library_name == "own":
        library.Model(foreign.shaken(starting_module(runs.tiny(*OWN[name])))).save_pretrained(folder)
    elif library_name == "open_clip":
        foreign.open_clip_folder(folder, name)
    else:
        for part in foreign.owl(name) if name.startswith("owl") else foreign.transformers_model(name)[:3]:
            part.save_pretrained(folder)
    return folder


def outputs(folder):
    """On an image that needs no resizing, which the libraries round differently."""
    model = library.load(folder)
    image = jpeg(1, (model.module.preprocess.resize_to or model.module.preprocess.size,) * 2)
    if model.module.settings.family == "grounding":
        return [number for one in model.ground(image, ["a cat"], threshold=0)[:3] for number in (one.score, *one.box)]
    return [one.score for one in model.classify(image, ["Cat!", "a well-fed dog", "ring"])]


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *((f"own:{name}", format) for name in ("clip", "siglip") for format in ("transformers", "open_clip")),
        *((f"transformers:{name}", "transformers") for name in ("siglip2", "align", "dual", "owlvit", "owlv2")),
        *((f"transformers:{name}", "open_clip") for name in ("siglip", "clip")),
        *((f"open_clip:{name}", "transformers") for name in ("vit", "siglip")),
        *((f"open_clip:{name}", "open_clip") for name in ("resnet", "clipa")),
    ],
)
def test_an_export_passes_its_check_and_loads_back_the_same(vlp, tmp_path, kind, format):
    assert "with the same outputs" in vlp("export", source(tmp_path / "in", kind), tmp_path / "out", "--format", format)
    assert outputs(tmp_path / "out") == pytest.approx(outputs(tmp_path / "in"), abs=1e-4)


@pytest.mark.parametrize("kind", ["own:siglip", "own:borrowed", "own:unpadded"])
def test_onnxruntime_gives_our_vectors(vlp, tmp_path, kind):
    assert "loads in onnx" in vlp("export", source(tmp_path / "in", kind), tmp_path / "out", "--format", "onnx")


@pytest.mark.parametrize(
    ("kind", "format", "reason"),
    [
        ("own:borrowed", "transformers", "a `timm` image tower and a `transformers` text tower"),
        ("own:unpadded", "transformers", "its SigLIP has"),
        ("own:unpadded", "open_clip", "class token and a linear projection"),
        ("transformers:siglip2", "onnx", "no fixed size"),
        ("transformers:owlvit", "open_clip", "cannot be exported to open_clip"),
    ],
)
def test_a_design_that_the_library_lacks_is_refused_with_the_reason(vlp, tmp_path, kind, format, reason):
    assert reason in vlp("export", source(tmp_path / "in", kind), tmp_path / "out", "--format", format, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("image_processor_of", lambda _: SiglipImageProcessor(size={"height": 24, "width": 24}), "image vectors"),
        ("_blocks", lambda made: {**made, "hidden_act": "quick_gelu"}, "vectors"),
        ("to_theirs", lambda made: {**made, "logit_scale": torch.tensor(1.0)}, "scores"),
    ],
)
def test_the_check_finds_a_wrong_crop_activation_or_temperature(vlp, tmp_path, monkeypatch, name, corrupt, message):
    right = getattr(writing, name)
    monkeypatch.setattr(writing, name, lambda *arguments: corrupt(right(*arguments)))
    assert f"{message} that differ" in vlp("export", source(tmp_path / "in", "own:clip"), tmp_path / "out", status=2)
