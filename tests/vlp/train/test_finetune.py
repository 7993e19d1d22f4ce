import copy
import shutil

import pytest
import torch
from hypothesis import given, strategies
from safetensors.torch import load_file

import vlp as library
from data_pipelines.dataset.held_out import TrainingPart
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.errors import InputError
from data_pipelines.sample import stored_entries
from tests.support import foreign, runs
from tests.support.files import encoded, jpeg, pairs, photo, write_files, write_tar
from vlp.config.schema import OptimSettings, TuneSettings
from vlp.evaluation.evaluation import Evaluation
from vlp.evaluation.intervals import Estimate
from vlp.evaluation.result import Result
from vlp.hub.loading import load_module
from vlp.hub.resizing import resized
from vlp.train import setup, training_data
from vlp.train.optim import lora
from vlp.train.optim.optimiser import build_optimiser
from vlp.train.sizing import sized

SHORT = "train={steps: 4, batch_size: 8, eval_every: 1, save_every: 1, keep_checkpoints: 0, precision: fp32}"


def finetune(out, start, *overrides, data="scenes:train:96"):
    return runs.train(
        out, f"init={start}", f"data.train={data}", "data.workers=0", SHORT, *overrides, recipe="finetune"
    )


def checkpoint(run, step):
    return load_file(run / f"checkpoints/step-{step:08d}/model.safetensors")


def test_it_learns_class_folders_with_no_other_setting(vlp, tiny_run, tmp_path, capsys):
    folder = write_files(tmp_path / "in", {f"class {n % 2}/{n}.jpg": jpeg(n % 2, (40 + n, 30)) for n in range(40)})
    vlp("train", "finetune", f"init={tiny_run}", f"data.train={folder}", f"out={tmp_path / 'run'}")
    lines = runs.metrics(tmp_path / "run")
    assert [line["step"] for line in lines if "eval/held-out/top1" in line] == [0, 10, 20, 30]
    assert lines[-1]["loss"] < lines[1]["loss"]


@pytest.mark.parametrize(
    ("run", "data", "metric"),
    [("grounding_run", "scenes:refs:96", "any_box_r1"), ("fused_run", "scenes:pairs:48", "consistency")],
)
def test_other_families_are_tuned_for_what_their_data_holds(request, tmp_path, run, data, metric):
    assert f"eval/held-out/{metric}" in runs.metrics(finetune(tmp_path, request.getfixturevalue(run), data=data))[0]


@pytest.mark.parametrize(("samples", "batch", "steps"), [(9, 9, 30), (1800, 32, 56), (10**6, 1024, 977)])
def test_the_defaults_follow_the_data_and_never_override_a_setting(samples, batch, steps):
    recipe = sized(runs.tiny("init=x", recipe="finetune"), samples)
    assert (recipe.train.batch_size, recipe.train.steps) == (batch, steps)
    recipe = sized(runs.tiny("init=x", "train.steps=1000", "optim.lr=5e-4", recipe="finetune"), samples)
    assert (recipe.train.steps, recipe.optim.lr) == (1000, 5e-4)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for number, own in enumerate([range(9), range(9, 10), range(10, 24)]):
        write_tar(folder / f"{number}.tar", pairs(own))
    return open_dataset(str(folder))


@given(share=strategies.floats(0.1, 0.9), length=strategies.integers(1, 5))
def test_each_sample_is_either_held_out_or_trained_on(shards, share, length):
    rest = TrainingPart(shards, share)
    runs_ = [
        (part, n, min(n + length, count)) for part, count in enumerate(rest.counts) for n in range(0, count, length)
    ]
    trained, held = (
        [one.key for run in runs_ for one in rest.read(*run)],
        [one.key for one in stored_entries(rest.held_out)],
    )
    assert len(held) == round(24 * share) and sorted(trained + held) == [one.key for one in stored_entries(shards)]


def test_a_new_run_holds_out_copies_together_and_a_started_one_keeps_its_split(tiny_run, tmp_path, monkeypatch, capsys):
    files = {f"{n}.jpg": encoded(photo(n % 20).reduce(1 + n // 20)) for n in range(40)}
    data = write_files(tmp_path / "in", files | {f"{n}.txt": f"photo {n % 20}" for n in range(40)})
    with monkeypatch.context() as patch:  # As released.
        patch.setattr(training_data, "find_copies", lambda *_, **__: None)
        finetune(tmp_path / "old", tiny_run, "train.steps=1", data=data)
    finetune(tmp_path / "new", tiny_run, "train.steps=1", data=data)
    for name, leaks in (("old", True), ("new", False)):
        recipe = runs.tiny("init=x", f"data.train={data}", f"out={tmp_path / name}", recipe="finetune")
        (part,) = training_data.open_sources(recipe)
        trained, held = ({one.captions for one in stored_entries(side)} for side in (part, part.held_out))
        assert bool(trained & held) == leaks
        finetune(tmp_path / name, tiny_run, "train.steps=2", data=data)
        assert "Resuming from step 1" in capsys.readouterr().err


def scripted(monkeypatch, **scores):
    """Each data set's scores, in the order of its evaluations."""

    def run(evaluation, *_, **__):
        value = scores[evaluation.settings.task].pop(0)
        return Result({"top1": Estimate(value, 0, 1)}, {"images": 1, "skipped": {}})

    monkeypatch.setattr(Evaluation, "run", run)


def test_the_best_step_is_kept_through_a_resume_and_a_loss_is_warned_of(tiny_run, tmp_path, monkeypatch, capsys):
    general = "eval.general={task: classification, data: 'scenes:classes:60'}", "result.start_fraction=0.25"
    scripted(monkeypatch, retrieval=[0.5, 0.6, 0.8, 0.7, 0.1, 0.7, 0.1], classification=[0.9, 0.9, 0.4, *[0.9] * 4])
    for launch in ("first", "resumed"):
        run, log = finetune(tmp_path, tiny_run, *general), capsys.readouterr().err
        expected = {name: 0.75 * w + 0.25 * runs.weights(tiny_run)[name] for name, w in checkpoint(run, 2).items()}
        assert runs.largest_difference(runs.weights(run), expected) < 1e-6, launch
        assert "held-out: top1 went from 50.0% to 80.0%" in log and "step 2, the best" in log
        assert "Warning: On general, the model may be worse than its start: top1 went from 90.0% to 40.0%" in log
        assert runs.column(run, "step") == [0, 1, 2, 3, 4]
        for step in (3, 4):
            shutil.rmtree(run / f"checkpoints/step-{step:08d}")


def test_checkpoints_can_be_averaged_afterwards(tiny_run, tmp_path):
    finetune(tmp_path, tiny_run)
    run = finetune(tmp_path, tiny_run, "result={keep: average, start_fraction: 0}")
    mean = {name: sum(checkpoint(run, step)[name] for step in range(1, 5)) / 4 for name in runs.weights(run)}
    assert runs.largest_difference(runs.weights(run), mean) < 1e-6 < runs.largest_difference(mean, checkpoint(run, 4))


def test_lower_layers_learn_more_slowly_or_not_at_all():
    module = setup.starting_module(runs.tiny("model.image.layers=3"))
    groups = build_optimiser(module, OptimSettings(layer_decay=0.5, trained_layers=2, text_lr_scale=0)).param_groups
    scales = {id(weight): group["lr_scale"] for group in groups for weight in group["params"]}
    names = ["image.embed.positions", *(f"image.stack.blocks.{n}.out.bias" for n in range(3)), "image.stack.norm.bias"]
    names += ["text.stack.norm.bias", "image_projection.weight"]
    assert [scales.get(id(module.get_parameter(name))) for name in names] == [None, None, 0.5, 1, 1, None, 1]


def test_merged_adapters_give_what_peft_does():
    module = setup.starting_module(runs.tiny(*runs.SIGMOID, runs.BERT)).eval()
    plain = copy.deepcopy(module)
    before = library.Model(plain).classify(jpeg(), ["a", "b c"])
    lora.add_adapters(module, TuneSettings(lora_rank=2, lora_alpha=5))
    for name, weight in module.named_parameters():
        assert weight.requires_grad == ("lora_" in name or not name.startswith(("image.", "text.")))
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    plain.load_state_dict(lora.merged(module, module.state_dict()))
    adapted, merged = ([one.score for one in library.Model(m).classify(jpeg(), ["a", "b c"])] for m in (module, plain))
    assert merged == pytest.approx(adapted, rel=1e-4) and merged != pytest.approx(
        [one.score for one in before], rel=0.01
    )


def test_adapters_change_only_linear_layers_and_resume_exactly(tiny_run, tmp_path):
    changes = "tune.lora_rank=2", "result={keep: last, start_fraction: 0}"
    whole = finetune(tmp_path / "whole", tiny_run, *changes)
    change = {name: weight - runs.weights(tiny_run)[name] for name, weight in runs.weights(whole).items()}
    assert torch.linalg.matrix_rank(change["image.stack.blocks.0.qkv.weight"], atol=1e-6) == 2
    assert not change["text.words.weight"].any() and not change["image.stack.blocks.0.qkv.bias"].any()
    shutil.copytree(whole / "checkpoints/step-00000002", tmp_path / "resumed/checkpoints/step-00000002")
    assert (
        runs.largest_difference(runs.weights(finetune(tmp_path / "resumed", tiny_run, *changes)), runs.weights(whole))
        == 0
    )


def test_resampled_positions_are_timms_and_a_shorter_limit_changes_no_short_text(tiny_run):
    from timm.layers import resample_abs_pos_embed

    start = load_module(str(tiny_run))
    changed = resized(start, 40, 9)
    torch.testing.assert_close(
        changed.image.embed.positions, resample_abs_pos_embed(start.image.embed.positions[None], [5, 5])[0]
    )
    torch.testing.assert_close(*(library.Model(one).embed_texts("a red ring") for one in (start, changed)))
    assert [len(one.tokenizer(["a " * 99])[0]) for one in (start, changed)] == [32, 9]


@pytest.mark.parametrize("kind", ["siglip", "dual", "resnet", "fused_run", "grounding_run"])
def test_a_model_trains_at_other_sizes(request, tmp_path, kind):
    start, sizes, data = tmp_path / "start", ["tune.image_size=64", "tune.text_length=50"], "scenes:train:96"
    if kind.endswith("_run"):
        start = request.getfixturevalue(kind)
    elif kind == "resnet":
        foreign.open_clip_folder(start, kind)
    else:
        for part in foreign.transformers_model(kind)[:3]:
            part.save_pretrained(start)
    if kind == "grounding_run":
        with pytest.raises(InputError, match="depends on their size"):
            finetune(tmp_path / "run", start, *sizes, data=data)
        sizes.pop()
    settings = load_module(str(finetune(tmp_path / "run", start, *sizes, "train.steps=1", data=data))).settings
    assert (settings.preprocess.size, settings.tokenizer.length) == (64, 50 if sizes[1:] else 32)


def test_a_student_comes_to_agree_with_a_teacher_that_has_other_inputs(tmp_path):
    for part in foreign.transformers_model("siglip")[:3]:
        part.save_pretrained(tmp_path / "teacher")
    common, samples = (
        ("train.steps=60", "optim.lr=0.003", "train.save_every=0"),
        list(stored_entries(open_dataset("scenes:test:40"))),
    )

    def chances(name):
        model = library.load(name)
        similarities = (
            model.embed_images([one.image for one in samples]) @ model.embed_texts(one.captions[0] for one in samples).T
        )
        return (similarities * model.module.scale().item()).log_softmax(1)

    taught = runs.train(tmp_path / "taught", *common, f"loss.teacher={tmp_path / 'teacher'}", "loss.distill=20")
    alone, teacher = runs.train(tmp_path / "alone", *common), chances(tmp_path / "teacher")
    near, far = (torch.kl_div(chances(run), teacher, log_target=True).sum() for run in (taught, alone))
    assert near < far / 5 and runs.weights(taught).keys() == runs.weights(alone).keys()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["init=null"], "Name one with init=MODEL"),
        (["data.train=scenes:train:9"], "too few to hold out"),
        (["data.held_out=0"], "result.keep=best needs an evaluation"),
        (["model.preprocess.size=64"], "tune.image_size"),
    ],
)
def test_a_mistake_is_named(tiny_run, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        finetune(tmp_path, tiny_run, *overrides)


def test_an_evaluation_that_is_added_later_scores_the_start_and_the_best_step_again(
    tiny_run, tmp_path, monkeypatch, capsys
):
    scripted(monkeypatch, retrieval=[0.5, 0.6, 0.9, 0.7, 0.1, 0.5, 0.2, 0.9], classification=[0.8, 0.1, 0.7])
    finetune(tmp_path, tiny_run)
    finetune(tmp_path, tiny_run, "train.steps=5", "eval.general={task: classification, data: 'scenes:classes:60'}")
    log = capsys.readouterr().err.rpartition("Resuming")[2]
    assert "step 2, the best" in log and "worse than its start: top1 went from 80.0% to 70.0%" in log


def test_a_locked_tower_keeps_its_statistics_and_a_trained_one_its_projection(tmp_path):
    for kind, setting in (("resnet", "optim.image_lr_scale=0"), ("clipa", "optim.trained_layers=0")):
        foreign.open_clip_folder(tmp_path / kind, kind)
        start, tuned = (
            load_module(str(tmp_path / kind)).state_dict(),
            runs.weights(finetune(tmp_path / f"{kind}-run", tmp_path / kind, setting)),
        )
        moved = {name for name in tuned if name.startswith("image.") and not torch.equal(tuned[name], start[name])}
        assert moved == set() if kind == "resnet" else "image.network.proj" in moved


def test_typed_epochs_win_over_a_recipes_steps():
    assert sized(runs.tiny("train.epochs=10"), 160).train.steps == 100
