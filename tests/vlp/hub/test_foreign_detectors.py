"""OWL-ViT, OWLv2 and DETR against transformers, on small random models."""

import io

import pytest
import torch
import transformers as hf
from PIL import Image

import vlp
from data_pipelines.errors import InputError
from grounding.heads.base import TextFeatures
from tests.support import foreign, runs
from tests.support.files import encoded, picture
from vlp.hub.exporting import export
from vlp.modeling.predictions import box_phrase_pairs
from vlp.train.setup import starting_module

PHRASES = ["a cat", "the red dog", "b"]


@pytest.mark.parametrize("kind", ["owlvit", "owlv2"])
@pytest.mark.parametrize("size", [(131, 70), (40, 90)])
@torch.no_grad()
def test_owl_gives_transformers_boxes_and_scores(tmp_path, kind, size):
    theirs, processor, tokenizer = parts = foreign.owl(kind)
    for part in parts:
        part.save_pretrained(tmp_path / "theirs")
    image = Image.open(io.BytesIO(encoded(picture(1, size), "PNG")))
    texts = tokenizer(PHRASES, padding=True, return_tensors="pt")
    module = vlp.load(tmp_path / "theirs", device="cpu").module
    pixels = module.image.embed.normalise(module.preprocess(image)[None]).permute(0, 3, 1, 2)
    # OWLv2's processor resizes in floats, and we round to bytes: one level of 255 is 0.015 here.
    slack = 0.016 if kind == "owlv2" else 1e-6
    torch.testing.assert_close(pixels, processor(images=image, return_tensors="pt").pixel_values, atol=slack, rtol=0)
    outputs = theirs(pixel_values=pixels, **texts)
    (expected,) = processor.post_process_object_detection(outputs, threshold=-1, target_sizes=[size[::-1]])
    vlp.load(tmp_path / "theirs", device="cpu").save_pretrained(tmp_path / "ours")
    for name in ("theirs", "ours"):
        locator = vlp.load(tmp_path / name, device="cpu").predictor
        (answers,) = locator.score_boxes(locator.module.preprocess(image)[None], [size], [locator.split(PHRASES)])
        xyxy, scores, _ = box_phrase_pairs(answers)
        boxes = expected["boxes"].clamp(min=0).minimum(torch.tensor(size * 2)).repeat(len(PHRASES), 1)
        torch.testing.assert_close(xyxy, boxes, atol=1e-3, rtol=0)
        torch.testing.assert_close(scores, outputs.logits[0].T.sigmoid().flatten(), atol=2e-5, rtol=0)


def test_an_imported_owl_fine_tunes(tmp_path):
    for part in foreign.owl("owlv2"):
        part.save_pretrained(tmp_path / "owl")
    overrides = f"init={tmp_path / 'owl'}", "train.steps=12", "optim.lr=0.003"
    losses = runs.column(runs.train(tmp_path / "run", *overrides, recipe=runs.GROUNDING), "loss")
    assert sum(losses[-3:]) < 0.7 * sum(losses[:3])


def test_an_exported_owl_keeps_its_threshold_and_classes(tmp_path):
    for part in foreign.owl("owlv2"):
        part.save_pretrained(tmp_path / "owl")
    module = vlp.load(tmp_path / "owl").module
    module.settings = module.settings.model_copy(update={"threshold": 0.37, "classes": ["ring", "Bar"]})
    export(module, tmp_path / "out", "transformers")
    back = vlp.load(tmp_path / "out").predictor
    assert (back.threshold, back.classes) == (0.37, ["ring", "Bar"])


@torch.no_grad()
def test_a_head_that_starts_from_detr_gives_its_boxes_when_there_are_no_words(tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 12, "encoder_ffn_dim": 13, "decoder_ffn_dim": 13, "encoder_layers": 1, "decoder_layers": 2}
    backbone = hf.TimmBackboneConfig(backbone="test_resnet", out_indices=[4])
    config = hf.DetrConfig(
        backbone_config=backbone, encoder_attention_heads=3, decoder_attention_heads=3, num_queries=7, **sizes
    )
    theirs = foreign.shaken(hf.DetrForObjectDetection(config))
    theirs.save_pretrained(tmp_path / "detr")
    words = foreign.shaken(hf.BertModel(hf.BertConfig(**foreign.STACK, vocab_size=150)))
    for part in (words, foreign.bert_tokenizer()):
        part.save_pretrained(tmp_path / "bert")
    overrides = [
        "model.image={kind: timm, name: test_resnet}",
        f"model.text={{kind: transformers, pretrained: {tmp_path / 'bert'}}}",
        f"model.tokenizer.name={tmp_path / 'bert'}",
        f"model.head={{pretrained: {tmp_path / 'detr'}, strides: [32]}}",
        "model.preprocess.size=96",
    ]
    module = starting_module(runs.tiny(*overrides, recipe=runs.GROUNDING)).eval()
    assert torch.equal(module.text.network.get_input_embeddings().weight, words.get_input_embeddings().weight)
    pixels, nothing = module.preprocess(picture())[None], torch.zeros(1, 1, dtype=torch.bool)
    found = module.head(
        module.image(pixels), TextFeatures(torch.zeros(1, 1, 32), nothing, nothing[None]), None, None
    ).boxes
    expected = theirs(module.image.normalise(pixels).permute(0, 3, 1, 2)).pred_boxes
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="does not fit the recipe's architecture"):
        starting_module(runs.tiny(*overrides, "model.head.queries=8", recipe=runs.GROUNDING))
