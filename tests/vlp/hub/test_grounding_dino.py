"""Grounding DINO and MM-Grounding-DINO against transformers, and through fine-tuning and export."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.loss.loss_grounding_dino import GroundingDinoHungarianMatcher, GroundingDinoImageLoss

import vlp
from data_pipelines.streaming.batch import Tokens
from grounding.boxes import cxcywh_to_xyxy
from grounding.prompts import Prompt
from grounding.targets import Targets
from tests.support import grounding_dino, runs
from vlp.families.grounding.collator import GroundingBatch
from vlp.families.grounding.grounding_dino import layout
from vlp.families.grounding.grounding_dino.model import token_losses
from vlp.families.grounding.grounding_dino.transformers_folder import correct_text_positions
from vlp.hub.export_check import probe_image, resizing_in_bytes
from vlp.hub.exporting import export
from vlp.hub.transformers.export_inputs import as_levels

# MM-Grounding-DINO has a head for each layer, even where its configuration has the default of a shared one.
KINDS = ("grounding-dino", "mm-grounding-dino")
HAS_FAULTY_POSITIONS = transformers.__version__.startswith("5.17.")
IMAGES = [probe_image(), probe_image().resize((50, 90)), probe_image().resize((64, 64))]
PHRASES = [["A red ring", "bar"], ["the large blue bar on the left"], ["ring", "small bar", "blue ring"]]
LABELS = [[1, 0, 0], [], [2, 1]]


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: grounding_dino.save_random(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


def both_libraries(folder, rows):
    """Our module and batch, and their outputs with the labels, for a padded batch of these samples."""
    module = vlp.load(folder).module
    images, texts = [IMAGES[row] for row in rows], [PHRASES[row] for row in rows]
    inputs = transformers.AutoProcessor.from_pretrained(folder)(images, texts, padding=True, return_tensors="pt")
    text, phrases = module.encode([Prompt.of(of_image) for of_image in texts])
    assert text.padded()[0].equal(inputs["input_ids"])
    boxes = 0.2 + 0.4 * torch.rand(len(rows), 3, 4, generator=torch.Generator().manual_seed(0))
    positive_map, labels = torch.zeros(len(rows), 3, phrases.shape[1], dtype=torch.bool), []
    for index, row in enumerate(rows):
        positive_map[index, range(len(LABELS[row])), LABELS[row]] = True
        labels.append({"class_labels": torch.tensor(LABELS[row]).long(), "boxes": boxes[index, : len(LABELS[row])]})
    mask = inputs["pixel_mask"]
    batch = GroundingBatch(
        keys=[],
        replaced=[],
        images=as_levels(inputs["pixel_values"], module.preprocess),
        text=text,
        targets=Targets(phrases, cxcywh_to_xyxy(boxes), positive_map, [], 0),
        image_sizes=torch.stack([mask[:, :, 0].sum(1), mask[:, 0].sum(1)], 1),
    )
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folder)
    if HAS_FAULTY_POSITIONS:
        correct_text_positions(model, module.prompt_layout(*text.padded()).positions)
    return module, batch, model(**inputs, labels=labels), labels


def predictions_of(module, batch):
    prompt = module.prompt_layout(*batch.text.padded())
    maps, tokens = module.image(batch.images), module.text(batch.text)
    return module.head(maps, tokens, prompt, batch.image_sizes, batch.images.shape[1:3]), prompt.token_mask


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_padded_batch_has_transformers_logits_boxes_and_loss(folders, kind):
    module, batch, theirs, labels = both_libraries(folders[kind], range(3))
    assert module.settings.head.shared_box_head == (kind == "grounding-dino")
    ours, token_mask = predictions_of(module, batch)
    length, is_token = token_mask.shape[1], token_mask[:, None]
    proposed = theirs.enc_outputs_class.amax(2).topk(9).indices[..., None]
    layers = [
        {"logits": theirs.enc_outputs_class.take_along_dim(proposed, 1), "pred_boxes": theirs.encoder_pred_boxes},
        *theirs.auxiliary_outputs,
        {"logits": theirs.logits, "pred_boxes": theirs.pred_boxes},
    ]
    same(ours.boxes, torch.stack([layer["pred_boxes"] for layer in layers]))
    same(ours.logits.where(is_token, -torch.inf), torch.stack([layer["logits"][..., :length] for layer in layers]))

    # Their criterion, on each sample alone: in a batch it takes some samples' positive tokens from other prompts.
    criterion = GroundingDinoImageLoss(GroundingDinoHungarianMatcher(1, 5, 2), 0.25, ["labels", "boxes"])
    expected = 0
    for row, of_image in enumerate(labels):
        for layer in layers:
            outputs = {key: layer[key][row : row + 1] for key in ("logits", "pred_boxes")}
            label_map = torch.nn.functional.pad(batch.targets.phrases[row].long(), (0, 24 - length))
            terms = criterion(
                outputs | {"label_maps": [label_map], "text_mask": outputs["logits"].isfinite()}, [of_image]
            )
            weighted = 2 * terms["loss_ce"] + 5 * terms["loss_bbox"] + 2 * terms["loss_giou"]
            expected += weighted * max(1, len(of_image["boxes"]))
    same(sum(module(batch).values()) / module.count(batch), expected / 5)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_loss_is_transformers_own_given_its_logits_for_the_proposals(folders, kind):
    """It scores the learned queries in their place. Its batches are right for two equal prompts."""
    module, batch, theirs, _ = both_libraries(folders[kind], [0, 0])
    ours, token_mask = predictions_of(module, batch)
    ours.logits[0] = theirs.encoder_logits[..., : token_mask.shape[1]]
    losses = token_losses(ours, batch.targets, token_mask, module.loss_settings)
    same(sum(losses.values()) / module.count(batch), theirs.loss)


@pytest.mark.parametrize("kind", KINDS)
def test_every_weight_learns_and_checkpointing_changes_no_gradient(folders, kind):
    module, batch, _, _ = both_libraries(folders[kind], range(3))

    def gradients():
        torch.manual_seed(0)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            loss = sum(module.train()(batch).values())
        return torch.autograd.grad(loss, list(module.parameters())), sum(saved)

    plain, all_saved = gradients()
    for tower in module.towers():
        tower.recompute_activations()
    recomputed, saved = gradients()
    assert all(gradient.any() for gradient in plain) and saved < all_saved / 3
    torch.testing.assert_close(recomputed, plain)


def test_a_layers_boxes_train_the_box_head_before_it_and_no_earlier_one(folders):
    module, batch, _, _ = both_libraries(folders["mm-grounding-dino"], [0])
    boxes = predictions_of(module, batch)[0].boxes
    biases = [head[-1].bias for head in (module.head.proposal_box, *module.head.boxes)]
    trained = [torch.autograd.grad(of_layer.sum(), biases, retain_graph=True) for of_layer in boxes]
    heads = [[index for index, gradient in enumerate(row) if gradient.any()] for row in trained]
    assert heads == [[0], [1], [1, 2], [2, 3]]


@torch.no_grad()
def test_the_padding_of_a_prompt_selects_no_query(folders):
    module, batch, _, _ = both_libraries(folders["grounding-dino"], [0])
    maps, tokens, (ids, token_mask) = module.image(batch.images), module.text(batch.text), batch.text.padded()
    noise = 10 * torch.randn(1, 64, tokens.shape[2], generator=torch.Generator().manual_seed(0))
    longer = module.prompt_layout(*(torch.nn.functional.pad(values, (0, 64)) for values in (ids, token_mask)))
    expected = module.head(maps, tokens, module.prompt_layout(ids, token_mask)).boxes
    same(module.head(maps, torch.cat([tokens, noise], 1), longer).boxes, expected)


@torch.no_grad()
def test_it_finds_the_boxes_of_transformers_post_processing(folders):
    folder, image, phrases = folders["mm-grounding-dino"], IMAGES[0], PHRASES[0]
    model, processor = vlp.load(folder), transformers.AutoProcessor.from_pretrained(folder)
    theirs = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folder)
    if HAS_FAULTY_POSITIONS:
        correct_text_positions(theirs, torch.tensor([[0, 0, 1, 2, 3, 0, 1, 0]]))
    with resizing_in_bytes():
        outputs = theirs(**processor(image, phrases, return_tensors="pt"))
    for phrase, tokens in zip(phrases, ([1, 2, 3], [5]), strict=True):
        only = type(outputs)(**{**outputs, "logits": outputs.logits[..., tokens]})
        (found,) = processor.post_process_grounded_object_detection(only, threshold=0, target_sizes=[image.size[::-1]])
        best = next(one for one in model.ground(image, phrases, threshold=0) if one.phrase == phrase)
        box = found["boxes"][found["scores"].argmax()].clamp(min=0).minimum(torch.tensor(image.size * 2))
        assert best.score == pytest.approx(float(found["scores"].max()), rel=1e-4)
        assert best.box == pytest.approx(box.tolist(), abs=0.01)
    assert model.predictor.threshold == 0.25
    maps = model.module.image(torch.zeros(1, 2, 2, 3, dtype=torch.uint8))  # Fewer cells than queries.
    assert model.module.candidates(maps, *model.module.encode([Prompt.of(phrases)])).boxes.shape == (1, 4, 4)


def test_each_phrase_stays_whole_and_a_cut_prompt_ends_in_a_full_stop(folders):
    model = vlp.load(folders["grounding-dino"])
    module = model.module

    def words(text: Tokens):
        return " ".join(module.tokenizer.theirs.convert_ids_to_tokens(text.ids))

    text, phrases = module.encode([Prompt.of(["Red. Ring", "bar.", "what?", "[SEP]"])])
    assert words(text) == "[CLS] red ring . bar . what . [UNK] [UNK] [UNK] . [SEP]"
    assert [row.nonzero()[:, 0].tolist() for row in phrases[0]] == [[1, 2], [4], [6], [8, 9, 10]]
    assert module.prompt_layout(*text.padded()).positions.tolist() == [[0, 0, 1, 2, 0, 1, 0, 1, 0, 1, 2, 3, 0]]
    text, phrases = module.encode([Prompt.of(["ring " * 19, "red bar"])])
    assert words(text).endswith("ring . red . [SEP]") and phrases[0].any(1).tolist() == [True, False]
    assert [len(prompt.phrases) for prompt in model.predictor.split(["ring"] * 12)] == [11, 1]
    with pytest.raises(vlp.InputError, match="is empty"):
        model.ground(IMAGES[0], ["?"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_fine_tuned_model_exports_and_comes_back_with_its_threshold_and_classes(folders, tmp_path, kind):
    keys = [f"init={folders[kind]}", "data={train: 'scenes:refs:16', workers: 0, held_out: 0}", "optim.lr=0.01"]
    run = runs.train(
        tmp_path / "run", *keys, "train={steps: 2, batch_size: 2, compile: false}", recipe="grounding-dino"
    )
    model = vlp.load(run)
    model.module.settings = model.module.settings.model_copy(update={"threshold": 0.37, "classes": ["Ring", "bar"]})
    export(model.module, tmp_path / "out", "transformers")
    back = vlp.load(tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == kind
    assert back.module.settings == model.module.settings
    assert runs.largest_difference(back.module.state_dict(), model.module.state_dict()) == 0
    assert runs.largest_difference(vlp.load(folders[kind]).module.state_dict(), model.module.state_dict()) > 0


def test_the_published_weight_names_load_and_other_designs_are_refused(folders, tmp_path):
    folder = shutil.copytree(folders["grounding-dino"], tmp_path / "model")
    expected = vlp.load(folder).module.state_dict()
    stored = load_file(folder / "model.safetensors")
    assert any("conv_encoder.model.encoder.layers.0.blocks.0.attention.self.query" in name for name in stored)
    for kept in ("bbox_embed.0.", "model.decoder.bbox_embed.0."):  # safetensors keeps one copy of a shared head.
        others = [name for name in stored if ".bbox_embed." in f".{name}" and not name.startswith(kept)]
        save_file({name: stored[name] for name in stored if name not in others}, folder / "model.safetensors")
        assert runs.largest_difference(vlp.load(folder).module.state_dict(), expected) == 0

    save_file({name: stored[name] for name in stored if "level_embed" not in name}, folder / "model.safetensors")
    with pytest.raises(vlp.InputError, match="lacks the weight model.level_embed"):
        vlp.load(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"two_stage": False}))
    with pytest.raises(vlp.InputError, match="with two_stage True, not False"):
        vlp.load(folder)


def test_each_layer_keeps_its_own_head_whichever_copies_the_files_have(folders, tmp_path):
    """transformers would put the first layer's in the place of those that are left out."""
    folder = shutil.copytree(folders["mm-grounding-dino"], tmp_path / "model", ignore=lambda *_: ["model.safetensors"])
    stored = load_file(folders["mm-grounding-dino"] / "model.safetensors")

    def load(dropped):
        kept = [name for name in stored if not name.startswith(dropped)]
        parts = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(kept)}
        for part in set(parts.values()):
            save_file({name: stored[name] for name in kept if parts[name] == part}, folder / part)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": parts}))
        return vlp.load(folder).module.head

    head = load(("bbox_embed", "class_embed"))
    assert head.boxes[2][4].weight.equal(stored["bbox_embed.2.layers.2.weight"])
    assert head.logits[2].bias == stored["class_embed.2.bias"]
    with pytest.raises(vlp.InputError, match=r"lacks the weight \S*bbox_embed.2"):
        load(("bbox_embed.2", "model.decoder.bbox_embed.2"))


def test_the_export_check_finds_a_weight_in_the_wrong_place(folders, tmp_path, monkeypatch):
    module = vlp.load(folders["grounding-dino"]).module
    monkeypatch.setattr(layout, "_ATTENTION", layout._ATTENTION | {"query": "key", "key": "query"})
    with pytest.raises(vlp.InputError, match="failed its check"):
        export(module, tmp_path / "out", "transformers")
