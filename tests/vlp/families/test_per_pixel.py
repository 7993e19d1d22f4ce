"""The per-pixel family: its losses, its classes, each design's mechanism, and transformers' SegFormer."""

from dataclasses import replace
from random import Random

import pytest
import torch
import transformers
from PIL import Image

import vlp
from data_pipelines.errors import InputError, UnusableSample
from data_pipelines.fields.masks.run_lengths import decode
from data_pipelines.fields.masks.tensors import VOID
from data_pipelines.synthetic.occlusion import PANOPTIC_CLASSES
from data_pipelines.synthetic.splits import scene
from data_pipelines.transforms.augment import Augment
from tests.support import per_pixel, runs
from vlp.encoders.vision.feature_maps import nearest_stages
from vlp.families.per_pixel.collator import LabelMapBatch, model_label_map
from vlp.families.per_pixel.losses import class_dice_loss
from vlp.hub.export_check import probe_image, resizing_in_bytes
from vlp.hub.exporting import export
from vlp.hub.pretrained_tower import copy_tower_weights, load_pretrained_tower, with_pretrained_tower
from vlp.hub.resizing import resized
from vlp.hub.starting_weights import fresh_module
from vlp.modeling.abilities import EmbedsImages
from vlp.modeling.family import family_of
from vlp.train import setup

NAMES = ["road", "car", "sky"]


def module_of(name, *more, classes=NAMES):
    recipe = runs.tiny(*per_pixel.overrides(name, f"model.classes={classes}", *more), recipe=name)
    torch.manual_seed(0)
    module = fresh_module(recipe.model)
    module.use_loss(recipe.loss)
    return module


def label_map(module, classes):
    return next(family_of(module.settings).predictor(module.eval()).label_maps([probe_image()], classes))


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("name", per_pixel.RECIPES)
def test_every_weight_learns_and_an_image_of_void_adds_nothing(name, text):
    module = module_of(name, *per_pixel.TEXT * text, classes=PANOPTIC_CLASSES).eval()
    collator = module.collator(Augment())
    labelled, void = (
        collator.prepare(sample, Random(0))
        for sample in (scene("panoptic", 0), replace(scene("panoptic", 1), boxes=()))
    )
    alone, both = collator.collate([labelled], []), collator.collate([labelled, void], [])
    assert module.count(both).equal(module.count(alone))
    torch.testing.assert_close(terms := module(both), module(alone), rtol=1e-4, atol=0)
    sum(terms.values()).backward()
    assert [key for key, weight in module.named_parameters() if weight.requires_grad and weight.grad is None] == []
    assert label_map(module, PANOPTIC_CLASSES).shape == (83, 130)


def test_dice_is_the_mean_over_the_classes_that_an_image_has():
    labels = torch.tensor([[[0, 0, 1, VOID]]])
    logits = 50.0 * torch.nn.functional.one_hot(torch.tensor([[[0, 2, 1, 1]]])).permute(0, 3, 1, 2)
    assert class_dice_loss(logits, labels).item() == pytest.approx((1 - 2 / 3) / 2)


def test_a_repeated_stride_takes_evenly_spaced_layers():
    assert nearest_stages([16] * 12, [16] * 4) == [2, 5, 8, 11]
    assert nearest_stages([4, 8, 16, 16, 32], [4, 16, 32]) == [0, 3, 4]
    first, last = module_of("setr-mla").image(torch.zeros(1, 32, 32, 3, dtype=torch.uint8))
    assert not torch.allclose(first, last)


def test_classes_are_matched_by_name_and_what_no_object_covers_is_background():
    sample = scene("panoptic", 0)
    things = replace(sample, boxes=tuple(box for box in sample.boxes if not box.stuff), labels_every_pixel=False)
    columns = {name: column for column, name in enumerate(["background", *reversed(PANOPTIC_CLASSES)])}
    labels = model_label_map(things, columns, 64, 64).numpy()
    for box in sample.boxes:
        assert set(labels[decode(box.mask)]) == {0 if box.stuff else columns[sample.classes[box.label]]}
    with pytest.raises(UnusableSample, match="no background class"):
        model_label_map(things, dict.fromkeys(PANOPTIC_CLASSES, 0), 64, 64)


@pytest.mark.parametrize("name", ["setr-naive", "segmenter"])
def test_weights_from_text_take_any_names_in_any_order(name):
    module = module_of(name, *per_pixel.TEXT)
    labels = label_map(module, ["a tall tree", "water"])
    assert labels.equal(1 - label_map(module, ["water", "a tall tree"]))
    with pytest.raises(InputError, match="are the same in the model's 8 tokens"):
        label_map(module, ["Car", "car"])


def test_learned_weights_are_picked_by_name_and_outlast_a_change_of_classes():
    start = module_of("setr-naive")
    assert label_map(start, NAMES).equal(2 - label_map(start, NAMES[::-1]))
    with pytest.raises(InputError, match="has none for 'cars'. Did you mean car"):
        label_map(start, ["cars"])
    settings = start.settings.model_copy(update={"classes": ["sky", "tree", "grass", "road"]})
    adapted, pixels = family_of(settings).adapt(start, settings).eval(), start.preprocess(probe_image())[None]
    torch.testing.assert_close(adapted.logits(pixels)[:, [0, 3]], start.logits(pixels)[:, [2, 0]])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=scenes:masks:8", "have no classes"),
        ("data.train=scenes:refs:8", "masks"),
        ("data.augment.rand_augment=9", "would warp the image and not its label map"),
        ("model.preprocess.resize=crop", "must be squash"),
        ("model.tokenizer.length=9", "Set model.text too"),
    ],
)
def test_what_it_cannot_train_on_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        recipe = runs.tiny(*per_pixel.overrides("setr-naive", "data.held_out=0", override), recipe="setr-naive")
        setup.starting_module(recipe).collator(recipe.data.augment)


def test_a_class_that_names_a_side_is_not_flipped():
    assert module_of("setr-naive").collator(Augment(flip=True)).augment.flip
    assert not module_of("setr-naive", classes=["left lane", "sky"]).collator(Augment(flip=True)).augment.flip


def saved_segformer(folder, model_class, names=NAMES):
    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        **per_pixel.MIT, decoder_hidden_size=12, id2label=dict(enumerate(names)), classifier_dropout_prob=0.0
    )
    model = model_class(config)
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight) / 10)
    processor = transformers.SegformerImageProcessor(size={"height": 72, "width": 72})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor


def test_segformer_loads_with_transformers_outputs_loss_and_gradients_and_exports_back(tmp_path):
    theirs, processor = saved_segformer(tmp_path / "theirs", transformers.SegformerForSemanticSegmentation)
    ours = vlp.load(tmp_path / "theirs").module
    assert ours.settings.classes == NAMES

    assert resized(ours, 96, None).preprocess.size == 96

    export(ours, tmp_path / "back", "transformers")
    back = transformers.AutoModelForSemanticSegmentation.from_pretrained(tmp_path / "back")
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert back.config.id2label == theirs.config.id2label

    images = [probe_image(), probe_image().transpose(Image.Transpose.ROTATE_180)]
    with resizing_in_bytes():
        inputs = processor(images=images, return_tensors="pt")
    pixels, outputs = torch.stack([ours.preprocess(image) for image in images]), theirs(**inputs)
    torch.testing.assert_close(ours.logits(pixels), outputs.logits, rtol=0, atol=1e-5)
    expected = processor.post_process_semantic_segmentation(outputs, [(83, 130)] * 2)[0]
    assert (label_map(ours, NAMES) != expected).sum() <= 2  # Rounding may decide a tie.

    labels = torch.randint(VOID, len(NAMES), (2, 72, 72))
    batch = LabelMapBatch(keys=["a", "b"], replaced=[], images=pixels, labels=labels)
    loss = ours.train().requires_grad_()(batch)["cross_entropy"] / ours.count(batch)
    their_loss = theirs.train()(**inputs, labels=labels.masked_fill(labels == VOID, 255)).loss
    torch.testing.assert_close(loss, their_loss)
    (loss + their_loss).backward()
    torch.testing.assert_close(next(ours.parameters()).grad, next(theirs.parameters()).grad, rtol=0, atol=1e-5)


def test_mit_alone_loads_as_an_image_encoder_and_starts_the_recipe(tmp_path):
    theirs, _ = saved_segformer(tmp_path, transformers.SegformerForImageClassification)
    assert vlp.load(tmp_path).predictor.can(EmbedsImages)
    module = module_of("segformer", f"model.image.pretrained={tmp_path}")
    torch.testing.assert_close(module.image.network.state_dict(), theirs.segformer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("names", [NAMES, NAMES[:1]])
def test_segformer_also_embeds_images_and_gives_its_tower(tmp_path, names):
    theirs, processor = saved_segformer(tmp_path, transformers.SegformerForSemanticSegmentation, names)
    with resizing_in_bytes():
        states = theirs.segformer(**processor(images=[probe_image()], return_tensors="pt")).last_hidden_state
    expected = torch.nn.functional.normalize(states.mean((2, 3)))
    torch.testing.assert_close(vlp.load(tmp_path).embed_images([probe_image()]), expected, rtol=0, atol=1e-5)

    pretrained = load_pretrained_tower(str(tmp_path), "init_image")
    module = fresh_module(with_pretrained_tower(runs.tiny().model, pretrained))
    copy_tower_weights(module, pretrained)
    torch.testing.assert_close(module.image.network.state_dict(), theirs.segformer.state_dict(), rtol=0, atol=0)
    other = module_of("setr-naive")
    assert not family_of(other.settings).predictor(other).can(EmbedsImages)


def test_another_design_is_not_exported_as_segformer(tmp_path):
    with pytest.raises(InputError, match="it has only SegFormer"):
        export(module_of("segformer", "model.head.strides=[4,8]"), tmp_path / "out", "transformers")
