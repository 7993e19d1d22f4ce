import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import ExifTags, Image
from pycocotools import mask as coco_masks
from safetensors.torch import load_file, save_file

import vlp as library
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.fields.masks.run_lengths import decode
from data_pipelines.images.inputs import to_rgb
from data_pipelines.sample import stored_entries
from tests.support.browser import chromium, opened, scrolls_sideways
from tests.support.files import encoded, jpeg, picture, write_files
from tests.support.sam import transformers_masks
from tests.support.serving import serving
from vlp.segmenting.sam import attention
from vlp.segmenting.sam.model import Sam
from vlp.serve.app import create_app

PHRASES = ["a red circle", "a ring"]
ASKED = ["--phrase", PHRASES[0], "--phrase", PHRASES[1], "--threshold=0"]


@pytest.fixture(scope="module")
def model(grounding_run, sam):
    return library.load(grounding_run, mask_model=sam)


@pytest.fixture
def photo(tmp_path):
    """90 x 150 as a viewer shows it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return write_files(tmp_path / "photos", {"a.jpg": encoded(picture(size=(150, 90)), exif=exif)}) / "a.jpg"


@pytest.fixture
def embedded(monkeypatch):
    """Gets an entry whenever SAM embeds an image."""
    calls, embed = [], Sam.embed
    monkeypatch.setattr(Sam, "embed", lambda self, pixels: calls.append(pixels.shape) or embed(self, pixels))
    return calls


@pytest.mark.parametrize("tile", [None, 80])
def test_the_masks_are_transformers_from_one_embedding(model, grounding_run, sam, photo, embedded, monkeypatch, tile):
    monkeypatch.setitem(attention._SCORES_AT_ONCE, "cpu", 64 * 24)  # Several blocks in each kind of layer.
    detections = model.ground(photo, PHRASES, threshold=0, tile=tile)
    boxes_only = library.load(grounding_run).ground(photo, PHRASES, threshold=0, tile=tile)
    assert detections == boxes_only and boxes_only[0].mask is None and len(embedded) == 1
    masks = np.stack([detection.mask for detection in detections])
    expected = transformers_masks(sam, to_rgb(photo), [detection.box for detection in detections])
    assert masks.dtype == bool and masks.shape[1:] == (150, 90)
    assert (masks != expected).mean() < 1e-4 and 0.1 < expected.mean() < 0.9
    assert not tile or (expected != expected[0]).mean() > 0.01
    assert model.ground([photo], PHRASES, threshold=1, tile=tile) == [[]] and len(embedded) == 1


def test_the_tiles_of_a_rotated_photo_are_upright(model, photo):
    upright = np.asarray(to_rgb(photo))
    assert model.ground(photo, PHRASES, threshold=0, tile=80) == model.ground(upright, PHRASES, threshold=0, tile=80)


def test_evaluation_gets_the_same_masks_and_embeds_only_on_demand(model, sam, photo, embedded):
    predictor, image = model.predictor, to_rgb(photo)
    prompts = [predictor.split(PHRASES[:1]) + predictor.split(PHRASES[1:])]
    (boxes,) = predictor.score_boxes(model.preprocess(photo).cpu(), [image.size], prompts)
    (scored,) = predictor.score_masks([image], prompts)
    assert not embedded
    chosen = torch.tensor([2, 0])
    for (xyxy, scores), masks in zip(boxes, scored, strict=True):
        torch.testing.assert_close(masks.scores, scores)
        assert (
            (masks.logits(chosen) > 0).cpu().numpy() != transformers_masks(sam, image, xyxy[chosen].tolist())
        ).sum() < 3
    assert len(embedded) == 1


def test_eval_scores_sams_masks_with_one_embedding_an_image(vlp, grounding_run, sam, embedded):
    command = "eval", grounding_run, "referring-segmentation", "scenes:masks-val:3", "--json"
    assert 0 < json.loads(vlp(*command, "--mask-model", sam))["metrics"]["oiou"] < 1 and len(embedded) == 3
    assert "--mask-model" in vlp(*command, status=2)


def test_many_masks_are_never_all_at_their_full_size(model):
    boxes, image = [(n, 0, 500, 400) for n in range(40)], picture(size=(1000, 800))
    model.predictor.masks_of(picture(size=(2000, 1)), boxes[:1])  # A side would be resized to nothing.
    tracemalloc.start()  # It sees numpy's arrays.
    detections = model.predictor.with_masks(image, [library.Detection("a", 1, box) for box in boxes])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert detections[-1].mask.shape == (800, 1000) and peak < 20 * 800 * 1000


def test_the_command_and_the_server_give_the_librarys_masks(vlp, model, grounding_run, sam, photo, tmp_path):
    expected = np.stack([detection.mask for detection in model.ground(photo, PHRASES, threshold=0)], 2)
    command = ["ground", grounding_run, photo, *ASKED]
    out = ["--format=coco", "--out", tmp_path / "a.json", "--draw", tmp_path / "masks"]
    printed = json.loads(vlp(*command, "--mask-model", sam, "--json", *out))["boxes"]
    form = {"data": {"phrases": PHRASES, "threshold": 0}, "files": {"image": photo.read_bytes()}}
    served = TestClient(create_app(model)).post("/ground", **form).json()["results"][0]["boxes"]
    for boxes in (printed, served):
        assert np.array_equal(coco_masks.decode([box["mask"] for box in boxes]), expected)
    written = json.loads((tmp_path / "a.json").read_text())
    assert written["info"]["description"] == "Model-labelled by run + tiny-sam"
    assert written["annotations"][0]["segmentation"] == printed[0]["mask"]
    assert f" {expected[..., 0].sum():,} px" in vlp(*command, "--mask-model", sam).splitlines()[0]

    plain = json.loads(vlp(*command, "--json", "--draw", tmp_path / "boxes"))["boxes"]
    assert list(plain[0]) == ["phrase", "score", "box"]
    assert len({(tmp_path / name / "a.boxes.jpg").read_bytes() for name in ("masks", "boxes")}) == 2
    assert "--mask-model" in vlp(*command, "--format=png", "--out", tmp_path / "maps", status=2)


def test_captions_alone_give_a_mask_data_set(vlp, model, grounding_run, sam, tmp_path, embedded):
    photos = write_files(tmp_path / "photos", {"0.jpg": jpeg(0), "0.txt": "a cup", "1.jpg": jpeg(1), "1.txt": "of the"})
    command = ["label", grounding_run, photos, tmp_path / "out", "--threshold=0"]
    assert "boxes and masks are model-labelled" in vlp(*command, "--mask-model", sam) and len(embedded) == 1
    (sample,) = stored_entries(open_dataset(str(tmp_path / "out")))
    expected = transformers_masks(sam, to_rgb(sample.image), [box.xyxy for box in sample.boxes])
    assert (np.stack([decode(box.mask) for box in sample.boxes]) != expected).mean() < 1e-3
    assert sample.boxes_by_model == "run + tiny-sam" and sample.boxes[0].spans
    assert "other data or settings" in vlp(*command, status=2)


def test_a_wrong_mask_model_is_named_and_its_code_is_not_run(grounding_run, tiny_run, sam, tmp_path):
    def copy(name, **config):
        folder = shutil.copytree(sam, tmp_path / name)
        (folder / "config.json").write_text(json.dumps(json.loads((sam / "config.json").read_text()) | config))
        return folder

    partial, bare = copy("partial"), copy("bare")
    weights = load_file(sam / "model.safetensors")
    save_file({key: weights[key] for key in weights if "mask_decoder" not in key}, partial / "model.safetensors")
    shutil.copytree(bare, tmp_path / "unprocessed", ignore=shutil.ignore_patterns("*processor*"))
    for name, words in {
        "": "neither a folder nor a Hub name",
        grounding_run: "no config.json",
        copy("other", model_type="sam2"): "of the type 'sam2'",
        partial: "of SAM's weights",
        tmp_path / "unprocessed": "Save its SamProcessor",
    }.items():
        with pytest.raises(library.InputError, match=words):
            library.load(grounding_run, mask_model=name)
    with pytest.raises(library.InputError, match="cannot find boxes"):
        library.load(tiny_run, mask_model=sam)

    custom = copy("custom", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    (custom / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    library.load(grounding_run, mask_model=custom)
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium, which .ci/run installs")
def test_the_page_fills_the_masks_pixels(model, photo):
    detections = model.ground(photo, PHRASES, threshold=0)
    inside = """canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const at = (n) => Math.floor((n + 0.5) * canvas.height / 150);
        const alpha = (n) => data[4 * (at(Math.floor(n / 90)) * canvas.width + at(n % 90)) + 3];
        return [...Array(150 * 90).keys()].map((n) => alpha(n) > 0);
    }"""
    with serving(create_app(model)) as url, chromium() as browser, opened(browser, url, "phone") as page:
        page.fill("#lines", "\n".join(PHRASES))
        page.fill("#threshold", "0")
        page.set_input_files("#file", photo)
        drawn = np.reshape(page.locator("canvas").evaluate(inside), (150, 90))
        assert np.array_equal(drawn, np.any([detection.mask for detection in detections], 0)) and not drawn.all()
        assert page.locator("canvas").bounding_box() == pytest.approx(page.locator("#preview").bounding_box(), abs=1)
        assert not scrolls_sideways(page)
        page.fill("#threshold", "1")
        assert not page.locator("canvas").count()
