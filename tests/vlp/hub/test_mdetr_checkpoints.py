"""Checkpoints of MDETR's own trainer.

The expected values came from MDETR's own code, with timm 0.4.12, on the weights that `their_weights` draws.
"""

import argparse
import zlib

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from PIL import Image

import vlp
from grounding.prompts import Prompt
from tests.support import runs
from vlp.families.grounding import mdetr_layout

WIDTH, HIDDEN, QUERIES = 32, 24, 3
TEXT, SPANS = "the red ring left of a blue bar", [(0, 12), (21, 31)]
ROBERTA = {
    "vocab_size": 200,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "intermediate_size": 16,
    "max_position_embeddings": 514,
    "type_vocab_size": 1,
    "layer_norm_eps": 1e-5,
}
# Each query's cxcywh box, and then the probability of each phrase's tokens.
EXPECTED = {
    "resnet18": [
        [0.38749, 0.36107, 0.85044, 0.14536, 0.013868, 0.056795],
        [0.37705, 0.4272, 0.82701, 0.1472, 0.013215, 0.056662],
        [0.28927, 0.53006, 0.61873, 0.18608, 0.013264, 0.053567],
    ],
    "timm_tf_efficientnet_b3_ns": [
        [0.21959, 0.29496, 0.73493, 0.37034, 0.014305, 0.023477],
        [0.21213, 0.29678, 0.73973, 0.37231, 0.014206, 0.023796],
        [0.22226, 0.28497, 0.74015, 0.36475, 0.014532, 0.024309],
    ],
}


def their_shapes(backbone):
    """A ResNet with the alignment head and CLEVR's queries, or an EfficientNet with neither."""
    with torch.device("meta"):
        if backbone == "resnet18":
            body, channels = torchvision.models.resnet18(), 512
        else:
            body, channels = timm.create_model("tf_efficientnet_b3", features_only=True), 384
        text = hf.RobertaModel(hf.RobertaConfig(**ROBERTA))
    shapes = {
        f"{prefix}.{name}": weight.shape
        for prefix, part in (("backbone.0.body", body), ("transformer.text_encoder", text))
        for name, weight in part.state_dict().items()
        if weight.is_floating_point() and not name.startswith("fc.")
    }
    layers = {
        "class_embed": (256, WIDTH),
        **{f"bbox_embed.layers.{depth}": (rows, WIDTH) for depth, rows in enumerate((WIDTH, WIDTH, 4))},
        "input_proj": (WIDTH, channels, 1, 1),
        "transformer.resizer.fc": (WIDTH, 128),
        "transformer.resizer.layer_norm": (WIDTH,),
        "transformer.decoder.norm": (WIDTH,),
    }
    for stack, attentions, norms in (("encoder", [], "12"), ("decoder", ["cross_attn_image"], "134")):
        for block in (f"transformer.{stack}.layers.{depth}" for depth in range(2)):
            layers |= {f"{block}.linear1": (HIDDEN, WIDTH), f"{block}.linear2": (WIDTH, HIDDEN)}
            layers |= {f"{block}.norm{number}": (WIDTH,) for number in norms}
            for attention in (f"{block}.{name}" for name in ("self_attn", *attentions)):
                layers[f"{attention}.out_proj"] = (WIDTH, WIDTH)
                shapes |= {f"{attention}.in_proj_weight": (3 * WIDTH, WIDTH), f"{attention}.in_proj_bias": (3 * WIDTH,)}
    shapes["query_embed.weight"] = (QUERIES, WIDTH)
    if backbone == "resnet18":
        layers |= {f"contrastive_align_projection_{side}": (64, WIDTH) for side in ("image", "text")}
        layers["answer_type_head"] = (3, WIDTH)
        shapes["qa_embed.weight"] = (4, WIDTH)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def their_weights(backbone):
    weights = {}
    for name, shape in their_shapes(backbone).items():
        noise = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)).float()
        if len(shape) > 1:
            weights[name] = noise * (2 if "_embed.weight" in name and len(noise) < 9 else (5 / noise[0].numel()) ** 0.5)
        else:
            weights[name] = 0.2 * noise + name.endswith(("weight", "running_var"))
        if ".bn" in name and name.endswith(("weight", "running_var")):  # A small variance, so that its eps counts.
            weights[name] *= 0.1 if name.endswith("weight") else 0.01
    return weights


def picture():
    return Image.fromarray(np.random.RandomState(0).randint(256, size=(3, 20, 3), dtype=np.uint8)).resize((700, 90))


@pytest.fixture(autouse=True)
def local_tokenizer(monkeypatch):
    monkeypatch.setattr(mdetr_layout, "TOKENIZER", "scenes")


def saved(file, weights, **arguments):
    """As the trainer saves it. Its `model` is all zeros, so that only `model_ema` gives the expected values."""
    zeros = {name: torch.zeros(()).expand_as(weight) for name, weight in weights.items()}
    arguments = argparse.Namespace(nheads=2, **arguments)
    torch.save({"model": zeros, "model_ema": weights, "optimizer": {}, "epoch": 39, "args": arguments}, file)
    return file


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("mdetr") / "clevr.pth?download=1", their_weights("resnet18"))


def assert_matches(model, backbone):
    module, (width, height) = model.module, picture().size
    pixels = module.preprocess.unpadded(module.preprocess(picture()), width, height)
    with torch.no_grad():
        boxes, scores = module.candidates(module.image(pixels[None]), *module.encode([Prompt(TEXT, SPANS)]))
    expected = torch.tensor(EXPECTED[backbone])
    torch.testing.assert_close(boxes[0], expected[:, :4], atol=1e-4, rtol=0)
    torch.testing.assert_close(scores[0], expected[:, 4:], atol=0, rtol=1e-3)


def test_a_resnet_gives_mdetrs_outputs_also_when_saved_again(resnet, tmp_path, capsys):
    model = vlp.load(resnet, device="cpu", precision="fp32")
    notes = " ".join(capsys.readouterr().err.split())
    assert "Took the model_ema" in notes and "for question answering" in notes
    model.save_pretrained(tmp_path / "ours")
    assert_matches(vlp.load(tmp_path / "ours", device="cpu", precision="fp32"), "resnet18")
    assert not vlp.load(f"{resnet}#model").module.head.score.weight.any()
    with pytest.raises(vlp.InputError, match="under: model_ema, model"):
        vlp.load(f"{resnet}#teacher")


def test_an_efficientnet_under_a_mask_head_gives_mdetrs_outputs(tmp_path, capsys):
    weights = {f"detr.{name}": weight for name, weight in their_weights("timm_tf_efficientnet_b3_ns").items()}
    file = saved(tmp_path / "phrasecut.pth", weights | {"mask_head.lay1.bias": torch.zeros(3)})
    assert_matches(vlp.load(file, device="cpu", precision="fp32"), "timm_tf_efficientnet_b3_ns")
    assert "for masks" in " ".join(capsys.readouterr().err.split())


def test_it_is_fine_tuned_by_init(resnet, tmp_path):
    overrides = f"init={resnet}", "tune.image_size=48", "train={steps: 2, batch_size: 2, save_every: 0}"
    run = runs.train(tmp_path, *overrides, "data.augment.min_scale=0.7", recipe=runs.GROUNDING)
    assert all(0 < loss < 1e3 for loss in runs.column(run, "loss"))


def test_another_design_is_refused_and_its_arguments_never_run(tmp_path):
    class Call:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    weights = {name: torch.zeros(()).expand(shape) for name, shape in their_shapes("resnet18").items()}
    for changes, arguments, message in [
        ({}, {"dilation": True, "output_dir": Call()}, "--dilation"),
        ({}, {"backbone": "resnet50-gn"}, "another backbone"),
        ({"transformer.CLS.weight": torch.zeros(1, WIDTH)}, {}, "--contrastive_loss"),
        ({"transformer.encoder.norm.bias": torch.zeros(WIDTH)}, {}, "no place for transformer.encoder.norm.bias"),
        ({"query_embed.weight": torch.zeros(())}, {}, "lacks the matrix query_embed"),
    ]:
        with pytest.raises(vlp.InputError, match=message):
            vlp.load(saved(tmp_path / "other.pth", weights | changes, **arguments))
    assert not (tmp_path / "ran").exists()
