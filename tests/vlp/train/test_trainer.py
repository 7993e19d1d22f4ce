import shutil

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vlp as library
from data_pipelines.errors import InputError
from tests.support import runs
from tests.support.files import jpeg, write_tar
from vlp.config.recipe import load_recipe
from vlp.train import setup
from vlp.train.optim.optimiser import build_optimiser, learning_rate
from vlp.train.training_data import open_stream


def test_a_run_folder_holds_its_recipe_metrics_checkpoints_and_model(tiny_run):
    assert load_recipe(str(tiny_run / "recipe.yaml")) == runs.tiny(f"out={tiny_run}", "data.order=full")
    assert runs.column(tiny_run, "step") == [1, 2, 3, 4]
    assert all(line["lr"] > 0 and line["samples_per_s"] > 0 for line in runs.metrics(tiny_run))
    assert sorted(path.name for path in (tiny_run / "checkpoints").iterdir()) == ["step-00000002", "step-00000004"]


def test_it_learns_colours_on_unseen_scenes(tmp_path):
    sizes = "data.train=scenes:train:2000", "train.steps=150", "train.batch_size=32", "train.save_every=0"
    run = runs.train(tmp_path, *sizes, "optim.lr=0.003", "eval.new={task: classification, data: 'scenes:classes:150'}")
    assert runs.metrics(run)[-1]["eval/new/top5"] > 0.7  # Chance is 1 in 6.


@pytest.mark.parametrize("towers", [("model.image.dropout=0.2", "optim.ema=0.9"), (runs.CONVOLUTIONAL, runs.BERT)])
def test_a_run_resumed_at_any_step_repeats_the_uninterrupted_one(tmp_path, towers):
    settings = *towers, "train.steps=8", "train.save_every=1", "train.keep_checkpoints=0", "train.micro_batch_size=8"
    whole = runs.train(tmp_path / "whole", *settings)
    for step in (1, 5, 7, 8):  # An epoch ends at step 6.
        run, name = tmp_path / str(step), f"checkpoints/step-{step:08d}"
        shutil.copytree(whole / name, run / name)
        (run / "metrics.jsonl").write_text((whole / "metrics.jsonl").read_text() + '{"step": 9, "lo')
        runs.train(run, *settings, "data.workers=1")  # That takes a thread, so sums round otherwise.
        for column in ("step", "loss", "lr"):
            assert runs.column(run, column) == pytest.approx(runs.column(whole, column), abs=1e-5)
        assert runs.column(run, "samples_digest") == runs.column(whole, "samples_digest")
        assert runs.largest_difference(runs.weights(run), runs.weights(whole)) < 1e-5


def test_steps_equal_plain_adamw_with_clipping_and_an_average(tmp_path):
    settings = "optim.ema=0.25", "optim.clip_norm=0.5"
    recipe, run = runs.tiny(*settings), runs.train(tmp_path, *settings)
    module = setup.starting_module(recipe)
    groups = [
        {key: group[key] for key in ("params", "weight_decay")}
        for group in build_optimiser(module, recipe.optim).param_groups
    ]
    optimiser = torch.optim.AdamW(groups, betas=recipe.optim.betas, eps=recipe.optim.eps, foreach=False)
    average = {name: weight.clone() for name, weight in module.state_dict().items()}
    loader = setup.build_loader(recipe, open_stream(recipe), module, torch.device("cpu"))
    for step, (batch,) in enumerate(loader.steps(1, 4), start=1):
        optimiser.zero_grad()
        module.batch_loss(module(batch), slice(None))["contrastive"].backward()
        assert torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5) > 0.5
        for group in optimiser.param_groups:
            group["lr"] = (0.0005, 0.001, 0.001, 0.0005)[step - 1]
        optimiser.step()
        for name, weight in module.state_dict().items():
            average[name].lerp_(weight, 1 - min(0.25, step / (step + 9)))
    last = load_file(run / "checkpoints/step-00000004/model.safetensors")
    assert runs.largest_difference(last, module.state_dict()) < 1e-5 < runs.largest_difference(last, average)
    assert runs.largest_difference(runs.weights(run), average) < 1e-5


def test_only_matrices_decay():
    module = setup.starting_module(runs.tiny())
    groups = build_optimiser(module, runs.tiny().optim).param_groups
    decayed = {id(weight) for group in groups if group["weight_decay"] for weight in group["params"]}
    names = {name.split(".")[-2] for name, weight in module.named_parameters() if id(weight) in decayed}
    assert names == {"project", "qkv", "out", "up", "down", "image_projection", "text_projection"}


@pytest.mark.parametrize(("schedule", "late"), [("cosine", 0.1464), ("linear", 0.25), ("constant", 1)])
def test_schedules_scale_with_the_run(schedule, late):
    recipe = runs.tiny("train.steps=100", "optim.warmup=0.2", "optim.lr=1", f"optim.schedule={schedule}")
    assert [learning_rate(recipe, step) for step in (1, 10, 20, 81)] == pytest.approx([0.05, 0.5, 1, late], abs=1e-4)


def test_init_starts_from_a_model(tiny_run, tmp_path):
    run = runs.train(tmp_path, f"init={tiny_run}", "seed=5", "optim.lr=1e-9")
    assert runs.largest_difference(runs.weights(run), runs.weights(tiny_run)) < 1e-6


def test_batch_norm_on_part_of_a_batch_is_reported_before_the_first_step(tmp_path, capsys):
    run = runs.train(tmp_path / "whole", runs.CONVOLUTIONAL, runs.BERT, "train.activation_checkpointing=true")
    assert "unfrozen BatchNorm" not in capsys.readouterr().err  # It sees the whole batch.
    runs.train(tmp_path / "halves", runs.CONVOLUTIONAL, "train.micro_batch_size=8")
    log = capsys.readouterr().err
    assert 0 < log.index("unfrozen BatchNorm") < log.index("step 1/4")
    assert library.load(run).embed_images(jpeg()).shape == (1, 15)


def test_data_without_a_needed_field_is_refused_before_the_first_step(tmp_path):
    shard = write_tar(tmp_path / "bare.tar", {f"{number}.jpg": jpeg() for number in range(20)})
    with pytest.raises(InputError, match="bare.tar has no samples with an image and captions"):
        runs.train(tmp_path / "run", f"data.train={shard}")
    with pytest.raises(InputError, match="label, which classification needs"):
        runs.train(tmp_path / "run", "eval.x={task: classification, data: 'scenes:train:96'}")
    assert [path.name for path in (tmp_path / "run").iterdir()] == [".lock"]


def test_trackers_get_the_losses(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = runs.train(tmp_path, "train.trackers=[tensorboard, wandb]")
    events = EventAccumulator(str(run / "tensorboard/vlp")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(runs.column(run, "loss"))
    (record,) = run.glob("wandb/offline-run-*/*.wandb")
    assert repr(runs.column(run, "loss")[-1]).encode() in record.read_bytes()
    runs.train(run, "train.trackers=[wandb]", "train.steps=6")
    records = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert {one.name for one in records} == {record.name}  # The name holds the run's id.
    assert any(repr(runs.column(run, "loss")[-1]).encode() in one.read_bytes() for one in records)
