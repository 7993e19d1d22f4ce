"""ONNX exports of detectors and fusion models. Tracing is slow, so `benchmarks.exports --sweep` has the other heads."""

import ast
import html
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import ExifTags, Image

import vlp as library
from benchmarks.exports import card_program
from data_pipelines.errors import InputError
from data_pipelines.transforms.preprocess import Preprocess
from tests.support import foreign, heads, runs
from vlp.families.fusion.to_onnx import checking as fusion_checking
from vlp.families.grounding.to_onnx import checking, example, writing
from vlp.hub.export_check import probe_image
from vlp.hub.exporting import export
from vlp.hub.onnx.builder import UINT8, OnnxBuilder
from vlp.hub.onnx.inputs import pixels_seen
from vlp.hub.onnx.resizing import image_input, preprocessed
from vlp.hub.onnx.tracing import OnnxSession, _AreaByMatrices
from vlp.train.setup import starting_module

MARKUP = '<b>x</b> ``` "); [y](z)'
ONLY_A_DEPLOYERS_LIBRARIES = "import sys; sys.modules.update(dict.fromkeys(['torch', 'vlp', 'transformers', 'onnx']))"


def write_photo(folder, size):
    """Turned by its EXIF data, and partly transparent."""
    photo, exif = probe_image().resize(size), Image.Exif()
    photo.putalpha(Image.linear_gradient("L").resize(photo.size))
    exif[ExifTags.Base.Orientation] = 6
    photo.save(folder / "photo.jpg", "PNG", exif=exif)
    return folder / "photo.jpg"


def run_card(folder, *more, size=(130, 83)):
    """What the card's program prints, and then `more`."""
    write_photo(folder, size)
    program = "\n".join([ONLY_A_DEPLOYERS_LIBRARIES, card_program(folder), *more])
    finished = subprocess.run([sys.executable, "-I", "-c", program], cwd=folder, capture_output=True, text=True)
    assert finished.stderr == ""
    return list(map(ast.literal_eval, finished.stdout.splitlines()))


def shifted(layer):
    """A context in which the layer is not the one that was exported."""
    return mock.patch.dict(layer._parameters, bias=layer.bias + torch.linspace(1, -1, len(layer.bias)))


def assert_same_boxes(theirs, ours):
    assert ours and [name for name, _, _ in theirs] == [one.phrase for one in ours]
    assert [score for _, score, _ in theirs] == pytest.approx([one.score for one in ours], abs=1e-4)
    np.testing.assert_allclose([box for _, _, box in theirs], [one.box for one in ours], atol=0.02)


@pytest.mark.parametrize(("like", "interpolation"), [("open_clip", "bicubic"), ("transformers", "bilinear")])
@pytest.mark.parametrize(
    "options",
    [
        {"resize": "crop", "resize_to": 37},
        {"resize": "squash"},
        {"resize": "pad", "pad_value": 128},
        {"resize": "keep_ratio"},
        {"resize": "fit", "patch_size": 8},
        {"resize": "patches", "patch_size": 8},
    ],
    ids=lambda options: options["resize"],
)
def test_the_graph_resizes_as_we_do(tmp_path, options, like, interpolation):
    rule, op = Preprocess(size=32, like=like, interpolation=interpolation, **options), OnnxBuilder()
    op.output("pixels", preprocessed(image_input(op), rule), UINT8, ["rows", "columns", 3])
    op.save(tmp_path / "resize.onnx")
    session, random = OnnxSession(tmp_path / "resize.onnx"), np.random.default_rng(0)
    for shape in [(1, 1), (32, 32), (400, 33), (3, 700), (517, 333), *random.integers(1, 200, (10, 2))]:
        image = random.integers(256, size=(*shape, 3), dtype=np.uint8)
        ours, theirs = pixels_seen(rule, Image.fromarray(image)), session({"image": image})["pixels"]
        assert ours.shape == theirs.shape
        gaps = (ours.int() - theirs.int()).abs()
        assert gaps.max() <= 1 and gaps.sum() <= (3 if rule.resize == "pad" else 0)


def test_area_resampling_is_traced_as_torch_computes_it():
    planes = torch.rand(1, 2, 7, 10)
    with _AreaByMatrices():
        traced = torch.nn.functional.interpolate(planes, (4, 3), mode="area")
    torch.testing.assert_close(traced, torch.nn.functional.adaptive_avg_pool2d(planes, (4, 3)))


def test_a_detectors_own_classes_are_fixed_and_stay_text(vlp, tmp_path):
    for part in foreign.owl("owlv2"):
        part.save_pretrained(tmp_path / "owl")
    model, classes, out = library.load(tmp_path / "owl"), ["ring", MARKUP, "a cat"], tmp_path / "out"
    size = (32, 21)  # Only padded. Under the blur, a value can round either way by chance.
    photo = write_photo(tmp_path, size)
    threshold = float(np.mean([one.score for one in model.ground(photo, classes, threshold=0)[7:9]]))
    model.module.settings = model.module.settings.model_copy(
        update={"classes": classes, "threshold": threshold, "phrases": 2}
    )
    model.save_pretrained(tmp_path / "in")
    assert "3 fixed classes" in vlp("export", tmp_path / "in", out, "--format", "onnx")
    assert sorted(path.name for path in out.iterdir()) == ["README.md", "model.onnx"]
    assert not [weight.name for weight in onnx.load(out / "model.onnx").graph.initializer if ".text." in weight.name]

    default = 'print(len(session.run(None, {"image": read_image("photo.jpg")})[0]))'
    more = [*(f'print(detect("photo.jpg", {least}))' for least in (0, 1)), default]
    found, everything, nothing, count = run_card(out, *more, size=size)
    assert_same_boxes(found, model.ground(out / "photo.jpg"))
    assert_same_boxes(everything, model.ground(out / "photo.jpg", threshold=0))
    assert nothing == [] and count == len(found) < len(everything)
    assert len({tuple(box) for *_, box in everything}) == len(everything)
    page = MarkdownIt().render((out / "README.md").read_text().split("\n---\n")[1])
    assert f"<li><code>{html.escape(MARKUP)}</code></li>" in page and "<b>" not in page


def test_open_text_takes_more_phrases_than_a_prompt_holds(grounding_run, tmp_path):
    model = library.load(grounding_run)
    foreign.shaken(model.module).settings = model.module.settings.model_copy(update={"classes": ["ring"]})
    model.export(tmp_path / "out", format="onnx", open_text=True)
    phrases = ["A red Ring.", "x " * 20 + "y", "z " * 20 + "y", "café", "<end_of_text>", "it's", "a blue square"]
    too_long = 'try: detect("photo.jpg", ["x " * 31])\nexcept ValueError as error: print([str(error)])'
    _, found, (refusal,) = run_card(tmp_path / "out", f'print(detect("photo.jpg", {phrases}, 0))', too_long)
    assert_same_boxes(found, model.ground(tmp_path / "out/photo.jpg", phrases, threshold=0))
    assert "past the model's 32 tokens" in refusal


@torch.no_grad()
def test_fixed_classes_span_prompts_and_the_check_finds_a_fault_in_each_stage(tmp_path):
    torch.manual_seed(0)
    module = foreign.shaken(starting_module(runs.tiny(*heads.HEADS["dino"], recipe=runs.GROUNDING)))
    classes = ["red ring", "a blue square", "ring", "circle", "a green triangle"]
    inner = writing.write_files(module, classes, tmp_path)
    checking.check_files(module, classes, tmp_path, inner)
    (tmp_path / "README.md").write_text(f"```python\n{example.program(module, True, None)}```")
    _, found = run_card(tmp_path, 'print(detect("photo.jpg", 0))')
    assert_same_boxes(found, library.Model(module).ground(tmp_path / "photo.jpg", classes, threshold=0))

    bilinear = module.preprocess.model_copy(update={"interpolation": "bilinear"})
    for message, change in {
        "resizes an image": mock.patch.object(module, "preprocess", bilinear),
        "selected queries": shifted(module.head.queries.score),
        "boxes that differ": shifted(module.head.decoder.box[-1]),
        "scores that differ": shifted(module.head.score),
        "keeps other boxes": mock.patch("grounding.nms.NMS_IOU", 0.01),
    }.items():
        with change, pytest.raises(InputError, match=message):
            checking.check_files(module, classes, tmp_path, inner)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--phrase", "ring"], "Add --format onnx"),
        (["--format", "onnx", "--phrase", "ring", "--open-text"], "either fixed phrases or open text"),
        (["--format", "onnx", "--phrase", " "], "not blank"),
        (["--format", "onnx", "--phrase", "ring " * 40], "past the model's 32 tokens"),
    ],
)
def test_phrases_that_cannot_be_fixed_are_refused(vlp, grounding_run, tmp_path, flags, message):
    assert message in vlp("export", grounding_run, tmp_path / "out", *flags, status=2)
    assert not list(tmp_path.iterdir())


@torch.no_grad()
def test_each_head_of_a_fusion_model_runs_from_its_card_and_is_checked(fused_run, tmp_path):
    torch.manual_seed(0)
    model = library.load(fused_run)
    module = foreign.shaken(model.module)
    with pytest.raises(InputError, match="cannot find boxes"):
        export(module, tmp_path, "onnx", phrases=["ring"])
    export(module, tmp_path, "onnx")
    matches, answers, words, truths, captions = run_card(tmp_path)
    photo = tmp_path / "photo.jpg"
    scores = {one.label: one.score for one in model.classify(photo, ["cat", "red ring"])}
    assert matches == pytest.approx([scores["cat"], scores["red ring"]], abs=1e-4)
    assert answers == [model.answer(photo, "what is this?")[0].label]
    assert captions == [model.caption(photo)]
    assert truths in ([True], [False]) and re.fullmatch(r"\S+", *words)

    for head, message in (("matching", "itm"), ("answer", "vqa"), ("words", "mlm"), ("pair", "nlvr2")):
        layer = list(module.head[head].modules())[-1]
        with shifted(layer), pytest.raises(InputError, match=f"{message}_logits that differ"):
            fusion_checking.check_files(module, tmp_path)
