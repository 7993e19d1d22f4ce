"""`model.image=NAME` and `model.text=NAME` give the vectors of the encoder's own library, and the result exports."""

import re
import shlex
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

import vlp as library
from data_pipelines.errors import InputError
from data_pipelines.streaming.batch import Tokens
from tests.support import encoders, foreign, runs
from vlp.config.recipe import to_yaml
from vlp.families.contrastive.export_obstacles import OPEN_CLIP_TEXT_TYPES
from vlp.hub.export_check import probe_image, resizing_in_bytes
from vlp.hub.exporting import export, export_notice
from vlp.hub.loading import load_module
from vlp.train import entry
from vlp.train.setup import starting_module

TEXTS = ["a Cat", "Two dogs, asleep on a red rug."]
MEAN = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    images = ("dinov2", "vit", "clip", "siglip", "test_resnet", "test_vit", "mobilenetv3_small_050")
    theirs = {kind: encoders.image_encoder(folder / kind, kind) for kind in images}
    theirs |= {kind: encoders.text_encoder(folder / kind, kind) for kind in ("bert", "roberta", "t5", "gpt2")}
    encoders.add_modules(shutil.copytree(folder / "bert", folder / "minilm"), MEAN)
    return SimpleNamespace(folder=folder, theirs=theirs)


def lit(saved, image="dinov2", text="minilm", *overrides):
    names = f"model.image={saved.folder / image}", f"model.text={saved.folder / text}"
    return runs.tiny(*names, "model.embed_dim=16", *overrides, recipe="lit")


def pooled_texts(module, texts=TEXTS):
    return module.eval().text(Tokens.pack(module.tokenizer(texts)))


@pytest.mark.parametrize("kind", ["dinov2", "vit", "clip", "siglip", "test_resnet", "test_vit"])
def test_an_image_encoder_gives_its_librarys_vector_in_a_recipe_and_alone(saved, kind):
    with resizing_in_bytes():
        expected = saved.theirs[kind](probe_image())
    module = starting_module(lit(saved, kind)).eval()
    assert_close(module.image(module.preprocess(probe_image())[None]), expected, atol=1e-4, rtol=1e-4)
    if kind not in ("clip", "siglip"):
        alone = library.load(saved.folder / kind).embed_images([probe_image()])
        assert_close(torch.as_tensor(alone), normalize(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "pool", "length"),
    [("bert", "first", 40), ("roberta", "first", 39), ("t5", "mean", 512), ("gpt2", "last", 40)],
)
def test_a_plain_text_encoder_is_pooled_as_its_design_allows(saved, kind, pool, length):
    module = starting_module(lit(saved, "dinov2", kind))
    pooling = {
        "first": lambda states: states[0],
        "mean": lambda states: states.mean(0),
        "last": lambda states: states[-1],
    }
    assert_close(pooled_texts(module), torch.stack([pooling[pool](saved.theirs[kind](text)) for text in TEXTS]))
    assert module.settings.tokenizer.length == length


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_the_text_half_of_a_dual_encoder_is_a_text_encoder(saved, kind):
    model, _, tokenizer, options = foreign.transformers_model(kind)
    texts = ["a cat", "two dogs asleep"]
    expected = model.text_model(**tokenizer(texts, **options)).pooler_output
    assert_close(pooled_texts(starting_module(lit(saved, "dinov2", kind)), texts), expected)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        (MEAN, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode": "max"}, lambda states: states.amax(0)),
        ({"pooling_mode_lasttoken": True}, lambda states: states[-1]),
    ],
)
def test_sentence_transformers_modules_and_length_are_followed_and_saved(saved, tmp_path, pooling, pool):
    folder, dense = shutil.copytree(saved.folder / "bert", tmp_path / "encoder"), torch.nn.Linear(32, 10)
    encoders.add_modules(folder, pooling, dense, length=9)
    library.Model(starting_module(lit(saved, "dinov2", folder))).save_pretrained(tmp_path / "model")
    shutil.rmtree(folder)
    expected = normalize(dense(torch.stack([pool(saved.theirs["bert"](text, 9)) for text in TEXTS])).tanh())
    assert_close(pooled_texts(load_module(str(tmp_path / "model"))), expected)


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("1_Pooling/config.json", '{"pooling_mode": "weightedmean"}', "pools by weightedmean"),
        ("1_Pooling/config.json", '{"pooling_mode": ["cls", "mean"]}', "pools by cls and mean"),
        ("modules.json", '[{"type": "their_code.Transformer", "path": ""}]', "its modules are their_code.Transformer"),
        ("modules.json", "[1]", "is damaged"),
        ("config_sentence_transformers.json", '{"prompts": {"q": "query: "}, "default_prompt_name": "q"}', "prompt"),
        ("config.json", '{"model_type": "bert", "auto_map": {"AutoModel": "their.Model"}}', "runs no code"),
    ],
)
def test_what_cannot_be_honoured_is_refused(saved, tmp_path, file, contents, message):
    (shutil.copytree(saved.folder / "minilm", tmp_path / "encoder") / file).write_text(contents)
    with pytest.raises(InputError, match=f"model.text: .*{message}"):
        lit(saved, "dinov2", tmp_path / "encoder")


def test_a_timm_configuration_cannot_name_other_files():
    with pytest.raises(InputError, match="model_args.checkpoint_path is not allowed"):
        starting_module(runs.tiny(runs.CONVOLUTIONAL, "model.image.model_args={checkpoint_path: other.pt}"))


def test_a_wrong_name_is_refused_with_its_key(saved):
    for image, text, message in [
        ("bert", "bert", "model.image: .* no image encoder"),
        ("vit", "vit", "model.text: .* no text encoder"),
        ("missing", "bert", "model.image: .* no such folder"),
    ]:
        with pytest.raises(InputError, match=message):
            lit(saved, image, text)
    with pytest.raises(InputError, match="Did you mean resnet18.a1_in1k"):
        runs.tiny("model.image=timm:resnet18.a1_in1")
    assert runs.tiny("model.image=timm:resnet18").model.image.name == "resnet18.a1_in1k"


def test_the_users_keys_win_and_the_margin_follows_the_size(saved, tmp_path):
    model = lit(
        saved, "dinov2", "minilm", "model.preprocess.size=14", "model.text.pool=max", "model.tokenizer.length=5"
    ).model
    assert (model.preprocess.size, model.preprocess.resize_to) == (14, 16)
    assert (model.text.pool, model.tokenizer.length) == ("max", 5)
    (shutil.copytree(saved.folder / "vit", tmp_path / "bare") / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="Set model.preprocess.size"):
        lit(saved, tmp_path / "bare")
    given = "model.preprocess={size: 16, mean: [0, 0, 0], std: [1, 1, 1]}"
    assert starting_module(lit(saved, tmp_path / "bare", "bert", given)).preprocess.size == 16


def test_another_name_replaces_the_tokenizer_and_the_normalisation_of_a_recipe_file(saved, tmp_path):
    (file := tmp_path / "recipe.yaml").write_text(to_yaml(lit(saved, "dinov2", "minilm")))
    names = f"model.image={saved.folder / 'siglip'}", f"model.text={saved.folder / 'clip'}"
    model = runs.tiny(*names, recipe=str(file)).model
    assert (model.tokenizer.name, model.tokenizer.length) == (str(saved.folder / "clip"), 16)
    assert (model.preprocess.mean, model.preprocess.resize, model.preprocess.size) == ((0.5,) * 3, "squash", 28)


def test_a_pooler_that_the_checkpoint_lacks_is_warned_of(saved, capsys):
    starting_module(lit(saved, "vit", "bert", "model.image.pool=pooler"))
    assert "has no weights for its pooler" in capsys.readouterr().err


def test_other_families_keep_their_geometry_and_take_the_weights(saved):
    name = saved.folder / "dinov2"
    published = load_module(str(name)).image.state_dict()
    grounding = runs.tiny(f"model.image={name}", f"model.text={saved.folder / 'minilm'}", recipe=runs.GROUNDING)
    small = "model={fusion: {width: 12, heads: 3, layers: 1, pretrained: null}, tokenizer: {name: scenes}}"
    fusion = runs.tiny(
        f"model.image={name}", "model.preprocess.size=28", small, "data.train=scenes:train:8", recipe="vilt-b32"
    )
    for recipe in (grounding, fusion, runs.tiny(f"init_image={name}")):
        module = starting_module(recipe)
        assert_close(module.get_submodule(module.image_tower_names[0]).state_dict(), published)
        assert list(module.preprocess.mean) == encoders.COLOURS["image_mean"]
    assert (grounding.model.preprocess.resize, fusion.model.image.stride) == ("squash", 7)
    with pytest.raises(InputError, match="init_image"):
        starting_module(runs.tiny(f"init={name}"))


def test_a_run_resumes_without_its_encoders_and_says_once_what_will_not_export(saved, tmp_path, capsys):
    copies = [shutil.copytree(saved.folder / name, tmp_path / name) for name in ("dinov2", "minilm")]
    keys = "data={train: 'scenes:train:16', workers: 0}", "train.batch_size=8", f"out={tmp_path / 'run'}"
    for steps in (1, 2, 3):
        entry.train(lit(saved, *copies, *keys, f"train.steps={steps}"))
        for copy in copies if steps == 2 else ():
            shutil.rmtree(copy)
    entry.train(runs.tiny("train.steps=4", recipe=str(tmp_path / "run" / "recipe.yaml")))
    said = "".join(capsys.readouterr())
    assert said.count("will not export to transformers (that needs model.text.pool=pooler).") == 1
    assert re.findall(r"Resuming from step (\d)", said) == ["1", "2", "3"]
    assert "since the last launch: model" not in said


@pytest.mark.parametrize(
    "case",
    [
        ("dinov2", "minilm"),
        ("dinov2", "roberta", "model.image.projection=mlp", "model.text.projection=mlp", "model.score=sigmoid"),
        ("clip", "bert", "model.image.projection=affine", "model.text.pool=max"),
        ("siglip", "bert", "model.embed_dim=32", "model.image.projection=none", "model.text.projection=none"),
        ("test_resnet", "minilm", "model.preprocess.size=32"),
        ("test_vit", "bert", "model.preprocess.size=32", "model.text.pool=pooler"),
        ("mobilenetv3_small_050", "minilm", "model.preprocess.size=32"),
    ],
    ids=lambda case: "-".join(case[:2]),
)
def test_an_open_clip_export_passes_its_check_and_loads_back(saved, tmp_path, monkeypatch, case):
    module = starting_module(lit(saved, *case)).eval()
    example = export(module, tmp_path, "open_clip").example
    back = load_module(str(tmp_path)).eval()
    tokens = Tokens.pack(module.tokenizer(TEXTS))
    assert_close(back.encode_text(tokens), module.encode_text(tokens))
    assert back.preprocess.resize_to == module.preprocess.resize_to
    assert str(tmp_path) not in (tmp_path / "open_clip_config.json").read_text()
    monkeypatch.chdir(tmp_path)
    probe_image().save("photo.jpg", format="png")
    with resizing_in_bytes():
        exec(example, names := {})
    assert_close(names["image"], module.encode_image(module.preprocess(probe_image())[None]), atol=1e-4, rtol=0)


def test_open_clip_is_told_where_to_find_the_text_encoders_configuration(saved, tmp_path):
    module = starting_module(lit(saved))
    text = module.settings.text.model_copy(update={"pretrained": "someone/encoder"})
    module.settings = module.settings.model_copy(update={"text": text})
    for repository, expected in ((None, "someone/encoder"), ("me/pushed", "me/pushed")):
        export(module, tmp_path / expected, "open_clip", repository)
        assert f'"hf_model_name": "{expected}"' in (tmp_path / expected / "open_clip_config.json").read_text()


@pytest.mark.parametrize(
    ("format", "case"),
    [
        ("transformers", ("dinov2", "minilm")),
        ("transformers", ("vit", "bert", "model.score=sigmoid", "model.image.projection=mlp")),
        ("open_clip", ("dinov2", "bert", "model.text={pool: last, projection: affine, dense: [{width: 8}]}")),
        ("transformers", (runs.CONVOLUTIONAL, "model.text.causal=false")),
        ("open_clip", ("model.image={pool: mean, input_norm: false}", "model.text.activation=quick_gelu")),
    ],
)
def test_a_refusal_names_the_keys_with_which_the_model_exports(saved, tmp_path, format, case):
    def module(*more):
        return starting_module(runs.tiny(*case, *more) if "=" in case[0] else lit(saved, *case, *more))

    with pytest.raises(InputError, match="no counterpart") as refusal:
        export(refused := module(), tmp_path / "refused", format)
    advice = re.search("Train it with (.*), or use", str(refusal.value))[1]
    assert f"{format} (that needs {advice})" in export_notice(refused)
    small = ["model.image={width: 12, heads: 3, layers: 1}"] if "kind: vit" in advice else []
    export(module(*shlex.split(advice), *small), tmp_path / "exported", format)


def test_the_advice_drops_an_init_image_that_would_override_it(saved):
    name = str(saved.folder / "test_resnet")
    notice = export_notice(starting_module(runs.tiny(f"init_image={name}")), name)
    assert "transformers (that needs init_image=null model.image='{kind: vit}')" in notice


def test_a_model_that_exports_or_never_could_gets_no_notice():
    for recipe in (runs.TINY, runs.GROUNDING):
        assert export_notice(starting_module(runs.tiny(recipe=recipe))) is None


def test_open_clips_text_towers_are_those_that_we_list():
    from open_clip.hf_configs import arch_dict

    assert set(OPEN_CLIP_TEXT_TYPES) == set(arch_dict)
