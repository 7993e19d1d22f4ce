"""One contract for every grounding head."""

import math
from random import Random

import pytest
import torch

import vlp
from data_pipelines.errors import InputError
from data_pipelines.synthetic.splits import scene
from data_pipelines.transforms.augment import Augment
from grounding.heads.denoising import with_denoising
from grounding.losses import alignment_loss
from tests.support import runs
from tests.support.foreign import shaken
from tests.support.heads import BORROWED, HEADS
from vlp.model import Model
from vlp.train.setup import starting_module

SAMPLES = [scene("refs", number) for number in range(6)]


def tiny_module(*overrides):
    return shaken(starting_module(runs.tiny(*overrides, recipe=runs.GROUNDING)))


def batch_of(module, numbers):
    collator = module.collator(Augment())
    return collator.collate([collator.prepare(SAMPLES[number], Random(number)) for number in numbers], [])


@pytest.mark.parametrize("overrides", [*HEADS.values(), BORROWED], ids=[*HEADS, "borrowed"])
def test_a_samples_loss_is_its_own_and_reaches_every_weight(overrides):
    module = tiny_module(*overrides).train()
    together, apart = module(batch_of(module, range(6))), [module(batch_of(module, [n])) for n in range(6)]
    torch.testing.assert_close(
        together, {name: sum(one[name] for one in apart) for name in together}, atol=1e-3, rtol=1e-4
    )
    sum(together.values()).backward()
    assert [name for name, weight in module.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("head", HEADS)
def test_it_trains_in_bf16_and_grounds_alike_when_saved_again(tmp_path, head):
    overrides = *HEADS[head], "train.precision=bf16", "train.steps=2", "train.activation_checkpointing=true"
    run = runs.train(tmp_path / "run", *overrides, recipe=runs.GROUNDING)
    assert all(map(math.isfinite, runs.column(run, "grad_norm")))
    model, phrases = vlp.load(run), ["red ring", "the bar on the left", "x.", "blue"]
    model.save_pretrained(tmp_path / "again")
    found = model.ground(SAMPLES[0].image, phrases, threshold=0)
    assert found == vlp.load(tmp_path / "again").ground(SAMPLES[0].image, phrases, threshold=0)
    assert {one.phrase for one in found} == set(phrases)
    assert [one.score for one in found] == sorted((one.score for one in found), reverse=True)
    assert all(0 <= x0 < x1 <= 64 and 0 <= y0 < y1 <= 64 for x0, y0, x1, y1 in (one.box for one in found))
    assert model.ground(SAMPLES[0].image, phrases, threshold=1) == []


def test_long_lists_are_split_between_whole_phrases():
    model = Model(tiny_module("model.phrases=5"))
    phrases = [f"thing {'very ' * (number % 20)}{number}" for number in range(60)]
    prompts = model.predictor.split(phrases)
    assert [text[start:end] for text, spans in prompts for start, end in spans] == phrases
    assert all(
        len(tokens) <= 32 and len(one.phrases) <= 5 for one in prompts for tokens in model.module.tokenizer([one.text])
    )
    assert {one.phrase for one in model.ground(SAMPLES[0].image, phrases, threshold=0)} == set(phrases)
    for phrase in ("word " * 31, " "):
        with pytest.raises(InputError, match="is empty, or past the model's 32 tokens"):
            model.ground(SAMPLES[0].image, ["fine", phrase])


def test_the_ordinary_queries_cannot_see_the_denoising_ones():
    plain, denoised = tiny_module(*HEADS["dino"], "model.head.denoising=0"), tiny_module(*HEADS["dino"])
    expected, found = plain(batch_of(plain, range(6))), denoised(batch_of(plain, range(6)))
    assert found.pop("denoising") > 0
    torch.testing.assert_close(found, expected)


def test_denoising_weights_add_up_to_one_for_each_box():
    module = tiny_module(*HEADS["boxes"])
    batch = batch_of(module, range(6))
    memory = module.head.encoder(module.image(batch.images), module.text_features(batch.text, batch.targets.phrases))
    _, assigned, weights = with_denoising(module.head.queries(memory)[0], memory.words, batch.targets, 9, True)
    totals = ((assigned[..., None] == torch.arange(batch.targets.positive_map.shape[1])) * weights[..., None]).sum(1)
    torch.testing.assert_close(totals, batch.targets.positive_map.any(2).float())


def test_the_alignment_loss_is_the_papers_formula():
    module = tiny_module()
    targets = next(one for number in range(6) if (one := batch_of(module, [number]).targets).positive_map.any())
    length = targets.phrases.shape[2]
    logits, assigned = torch.randn(4, length), torch.tensor([-1, 0, -1, -1])
    tokens = targets.phrases[0, targets.positive_map[0, 0]].any(0)
    expected = (-logits[1].log_softmax(0)[tokens].mean() - logits.log_softmax(0)[1, tokens].sum()) / 2
    found = alignment_loss(logits[None, None], assigned[None, None], targets, torch.ones(1, length).bool())
    torch.testing.assert_close(found, expected)


def test_mdetr_scores_a_phrase_by_objectness_and_alignment():
    module, outputs = tiny_module().eval(), {}
    for part in ("score", "align"):
        module.head.get_submodule(part).register_forward_hook(lambda _, __, out, part=part: outputs.update({part: out}))
    batch = batch_of(module, range(6))
    scores = module.candidates(module.image(batch.images), batch.text, batch.targets.phrases).scores
    for row, length in enumerate(batch.text.offsets.diff()):
        weights = outputs["align"][row, :, :length].softmax(1) @ batch.targets.phrases[row, :, :length].float().T
        torch.testing.assert_close(scores[row], weights * (1 - outputs["score"][row].softmax(1)[:, -1:]))


def test_a_frozen_tower_stays_and_lost_spans_are_counted(tmp_path, capsys):
    overrides = "optim.text_lr_scale=0", "model.tokenizer.length=6"
    trained = runs.weights(run := runs.train(tmp_path, *overrides, recipe=runs.GROUNDING))
    start = starting_module(runs.tiny(*overrides, recipe=runs.GROUNDING)).state_dict()
    assert {name.partition(".")[0] for name in start if not torch.equal(start[name], trained[name])} == {
        "image",
        "head",
    }
    lost = runs.column(run, "lost_spans")[-1]
    assert lost > 0 and f"{lost} phrases lost their boxes" in capsys.readouterr().err


def test_the_wrong_data_task_or_loss_key_fails_at_the_start(tmp_path):
    for override, message in [
        ("loss.label_smoothing=0.1", "does not apply"),
        ("eval.x={task: classification, data: 'scenes:classes:30'}", "grounding model"),
        ("model.head.denoising=3", "denoising needs"),
        ("model.preprocess.resize=crop", "cut off boxes"),
    ]:
        with pytest.raises(InputError, match=message):
            runs.train(tmp_path, override, recipe=runs.GROUNDING)


@pytest.mark.parametrize("key", ["rand_augment=9", "policy=v0", "jitter=0.4", "grey=0.2", "blur=0.5"])
def test_an_augmentation_that_could_falsify_a_phrase_is_refused(vlp, tmp_path, key):
    assert "does not apply" in vlp("train", runs.GROUNDING, f"data.augment.{key}", f"out={tmp_path}", status=2)


def test_owl_encodes_a_prompt_once_for_many_images_until_its_weights_may_have_changed():
    module, passes = tiny_module(*HEADS["owl"]), []
    module.text.register_forward_hook(lambda *_: passes.append(1))
    model = Model(module)
    first, other, again = (model.ground(SAMPLES[0].image, [phrase], threshold=0) for phrase in ("ring", "bar", "ring"))
    assert first == again and first[0].score != other[0].score and len(passes) == 2
    with torch.no_grad():
        shaken(model.module.text)
    assert model.ground(SAMPLES[0].image, ["ring"], threshold=0) != first
