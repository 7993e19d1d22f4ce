"""transformers' mask classifiers: the same outputs, loss and maps as there, and the commands that use them."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import vlp
from data_pipelines.synthetic.occlusion import PANOPTIC_CLASSES
from tests.support import mask_classifiers as small
from tests.support import runs
from vlp.families.mask_classification.collator import PADDING, MaskSetBatch
from vlp.hub.transformers.export_inputs import as_levels
from vlp.modeling.segmentation.maps import panoptic_map, semantic_map
from vlp.train import setup

CLASSES = list(PANOPTIC_CLASSES)
LAYOUTS = {
    "swin": small.save_maskformer,
    "resnet": lambda folder: small.save_maskformer(
        folder,
        small.RESNET,
        size={"height": 50, "width": 50},
        use_auxiliary_loss=False,
        dice_weight=2.0,
        cross_entropy_weight=3.0,
        no_object_weight=0.3,
    ),
    "detr": lambda folder: small.save_detr(folder, small.TIMM),
}


def photo(width=101, height=67):
    coarse = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By layout: the folder, our model, and transformers' model and processor."""
    folders = {name: tmp_path_factory.mktemp(name) for name in LAYOUTS}
    theirs = {name: LAYOUTS[name](folder) for name, folder in folders.items()}
    return {name: (folder, vlp.load(folder), *theirs[name]) for name, folder in folders.items()}


def normalised(pixels, processor):
    mean, std = torch.tensor([processor.image_mean, processor.image_std])
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()


@pytest.mark.parametrize("size", [(101, 67), (40, 130)])
@pytest.mark.parametrize("name", LAYOUTS)
@torch.no_grad()
def test_the_pixels_outputs_and_maps_are_those_of_transformers(saved, name, size):
    _, model, theirs, processor = saved[name]
    image, preprocess, predictor = photo(*size), model.module.preprocess, model.predictor
    pixels = preprocess.unpadded(preprocess(image), *size)[None]
    levels = as_levels(processor(image, return_tensors="pt")["pixel_values"], preprocess)
    torch.testing.assert_close(pixels.float(), levels, atol=1.01, rtol=0)
    expected = theirs(normalised(pixels, processor), output_hidden_states=True)
    if name == "detr":
        logits, masks = expected.logits, expected.pred_masks
        (wanted,) = processor.post_process_object_detection(expected, threshold=-1, target_sizes=[size[::-1]])
        ((boxes,),) = predictor.score_boxes(preprocess(image)[None], [size], [predictor.split(CLASSES)])
        within = wanted["boxes"].clamp(min=0).minimum(torch.tensor(size * 2))
        torch.testing.assert_close(boxes.xyxy, within, atol=0.01, rtol=0)
    else:
        logits, masks = expected.class_queries_logits, expected.masks_queries_logits
    (scored,) = predictor.score_masks([image], [predictor.split(CLASSES)])
    torch.testing.assert_close(scored[0].scores, logits[0].softmax(1)[:, :-1], atol=1e-4, rtol=0)
    torch.testing.assert_close(scored[0].logits(torch.arange(9)), masks[0], atol=1e-3, rtol=1e-3)

    # At the masks' own size, where it does not matter that transformers resizes after the sigmoid.
    grid = tuple(masks.shape[:1:-1])
    (labels,) = processor.post_process_semantic_segmentation(expected)
    assert len(labels.unique()) > 1 and semantic_map(scored, grid).equal(labels)
    (panoptic,) = processor.post_process_panoptic_segmentation(
        expected, overlap_mask_area_threshold=0, label_ids_to_fuse=set()
    )
    ours, by_id = panoptic_map(scored, grid, 0.5), {one["id"]: one for one in panoptic["segments_info"]}
    for segment, (label, score) in enumerate(zip(ours.labels.tolist(), ours.scores.tolist(), strict=True)):
        (same,) = panoptic["segmentation"][ours.segments == segment].unique().tolist()
        assert (by_id[same]["label_id"], by_id[same]["score"]) == (label, pytest.approx(score, abs=1e-4))
    assert len(ours.labels)


@pytest.mark.parametrize("name", ["swin", "resnet"])
def test_the_loss_and_its_gradient_are_those_of_transformers(saved, name):
    _, model, theirs, processor = saved[name]
    torch.manual_seed(1)
    counts = [3, 0, 11]  # The last has more masks than there are queries.
    images = torch.randint(256, (3, 64, 96, 3), dtype=torch.uint8)
    masks = (torch.rand(3, 11, 8, 12) < 0.3).repeat_interleave(8, 2).repeat_interleave(8, 3).roll((3, 1), (2, 3))
    labels = torch.randint(8, (3, 11)).masked_fill(torch.arange(11) >= torch.tensor(counts)[:, None], PADDING)
    batch = MaskSetBatch(keys=[], replaced=[], images=images, masks=masks, labels=labels)
    module = model.module
    loss = (torch.stack(list(module(batch).values())) / module.count(batch)).sum()
    expected = theirs(
        normalised(images, processor),
        output_hidden_states=True,  # Its auxiliary loss fails without.
        mask_labels=[row[:count].float() for row, count in zip(masks, counts, strict=True)],
        class_labels=[row[:count] for row, count in zip(labels, counts, strict=True)],
    ).loss
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    their_weights = [theirs.get_parameter(module.their_name(name)) for name in trained]
    ours, wanted = (
        torch.cat([part.flatten() for part in torch.autograd.grad(*arguments)])
        for arguments in ((loss, list(trained.values())), (expected, their_weights))
    )
    assert (ours - wanted).norm() < 1e-3 * wanted.norm()


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_segments_evaluates_and_is_saved(saved, name, tmp_path):
    model, image = saved[name][1], photo()
    found = model.ground(image, threshold=0.3)
    assert found and all(one.mask.shape == (67, 101) and one.mask.any() for one in found)
    # A score does not depend on which other classes are asked for.
    assert model.ground(image, found[0].phrase, threshold=0.3)[0] == found[0]
    assert model.ground(image, threshold=1) == []
    with pytest.raises(vlp.InputError, match="fixed classes.*'circel'.*circle"):
        model.ground(image, "circel")
    model.save_pretrained(tmp_path)
    assert vlp.load(tmp_path).ground(image, threshold=0.3) == found


@pytest.mark.parametrize("name", ["swin", "detr"])
def test_the_commands_take_it(vlp, saved, name, tmp_path):
    folder = str(saved[name][0])
    photo().save(tmp_path / "photo.png")
    assert '"counts"' in vlp("ground", folder, str(tmp_path / "photo.png"), "--json")
    for task, metric in {"instance": "mask_ap", "semantic": "miou", "panoptic": "pq"}.items():
        assert metric in vlp("eval", folder, f"{task}-segmentation", "scenes:panoptic-test:2", "--json")


def test_classes_of_one_name_are_added_up(saved, tmp_path):
    small.save_maskformer(tmp_path, classes=["a", "b", "a ", *"cdefg"])
    merged, apart = vlp.load(tmp_path).predictor, saved["swin"][1].predictor
    ((both,),) = merged.score_masks([photo()], [merged.split(["a"])])
    ((each,),) = apart.score_masks([photo()], [apart.split([CLASSES[0], CLASSES[2]])])
    torch.testing.assert_close(both.scores[:, 0], each.scores.sum(1))


def test_fine_tuning_keeps_the_known_classes_and_adds_the_others(tmp_path, capsys):
    theirs, _ = small.save_maskformer(tmp_path / "start", classes=["wall", "sky", "circle"])
    overrides = f"init={tmp_path / 'start'}", *small.TRAINING, "train.steps=2", "data.held_out=0.1"
    rows = setup.starting_module(runs.tiny(*overrides, recipe="finetune")).head["classes"].weight
    assert rows[[CLASSES.index("sky"), CLASSES.index("circle"), -1]].equal(theirs.class_predictor.weight[1:])
    run = runs.train(tmp_path / "run", *overrides, recipe="finetune")
    assert "threshold on" not in capsys.readouterr().err
    model = vlp.load(run)
    assert model.predictor.classes == CLASSES and "pq" in json.dumps(model.module.provenance["scores"])


def test_detr_does_not_train_and_its_detector_does_not_load(saved, tmp_path):
    with pytest.raises(vlp.InputError, match="does not train it"):
        setup.starting_module(runs.tiny(f"init={saved['detr'][0]}", *small.TRAINING, recipe="finetune"))
    saved["detr"][2].detr.save_pretrained(tmp_path)
    with pytest.raises(vlp.InputError, match="is a DetrForObjectDetection.*model.head.pretrained"):
        vlp.load(tmp_path)


def test_a_missing_weight_and_an_attention_from_the_hub_are_refused(saved, tmp_path):
    small.save_maskformer(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["class_predictor.bias"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(vlp.InputError, match="lacks the weight class_predictor.bias"):
        vlp.load(tmp_path)
    with pytest.raises(vlp.InputError, match="may not have the key attn_implementation"):
        runs.tiny(*small.OVERRIDES, "model.config.decoder_config.attn_implementation=eager")
