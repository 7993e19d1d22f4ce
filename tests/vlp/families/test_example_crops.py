import json

import numpy as np
import pytest
import torch
from PIL import Image

import vlp as library
from data_pipelines.errors import InputError
from tests.support import foreign
from tests.support.files import encoded, picture, write_files
from vlp.modeling.abilities import GroundsExamples


@pytest.fixture(scope="module")
def owl(tmp_path_factory):
    """(folder, transformers' model, its image processor)"""
    folder, parts = tmp_path_factory.mktemp("owl"), foreign.owl("owlvit")
    for part in parts:
        part.save_pretrained(folder)
    return folder, parts[0].eval(), parts[1]


@pytest.mark.parametrize("seed", range(3))
def test_the_query_and_its_boxes_are_those_of_transformers(owl, seed):
    folder, reference, processor = owl
    predictor, image, crop = library.load(folder).predictor, picture(seed, (32, 32)), picture(seed + 9, (32, 32))
    pixels, query_pixels = (processor(images=one, return_tensors="pt").pixel_values for one in (image, crop))
    with torch.no_grad():
        expected = reference.image_guided_detection(pixels, query_pixels)
    scores, (centres, sizes) = expected.logits[0, :, 0].sigmoid(), expected.target_pred_boxes[0].split(2, 1)
    boxes = (32 * torch.cat([centres - sizes / 2, centres + sizes / 2], 1)).clamp(0, 32)
    query = predictor.embed_region(crop, (0, 0, 32, 32))
    (found,) = predictor.ground_examples(predictor.module.preprocess(image)[None], [(32, 32)], {"it": query}, 0)
    assert len(found) > 4 and found[0].score == pytest.approx(scores.max().item(), abs=1e-4)
    for detection in found:
        patch = (boxes - torch.tensor(detection.box)).abs().amax(1).argmin()
        np.testing.assert_allclose([detection.score, *detection.box], [scores[patch], *boxes[patch]], atol=1e-3)


def test_a_crop_is_embedded_amid_grey_and_several_are_averaged(owl):
    predictor, crops = library.load(owl[0]).predictor, [picture(1, (20, 10)), picture(2, (8, 30))]
    canvas = Image.new("RGB", (50, 50), "grey")
    canvas.paste(crops[0], (15, 20))
    first, second = (predictor.embed_examples([crop]) for crop in crops)
    in_place = predictor.embed_region(canvas, (15, 20, 35, 30))
    torch.testing.assert_close(first, in_place / in_place.norm())
    torch.testing.assert_close(predictor.embed_examples(crops), (first + second) / 2)


def test_the_command_gives_the_librarys_boxes_in_tiles_too(vlp, owl, tmp_path):
    names = ["mugs/1.png", "mugs/2.png", "a=b.png", "photo.png"]
    write_files(tmp_path, {name: encoded(picture(seed, (70, 40)), "PNG") for seed, name in enumerate(names)})
    first, second, third, photo = (tmp_path / name for name in names)
    asked = [f"--example=mug={tmp_path / 'mugs'}", f"--example=pen={third}", "--tile=40", "--threshold=0", "--json"]
    printed = json.loads(vlp("ground", owl[0], photo, *asked))["boxes"]
    expected = library.load(owl[0]).ground(photo, examples={"mug": [first, second], "pen": third}, threshold=0, tile=40)
    assert {one.phrase for one in expected} == {"mug", "pen"}
    assert printed == [{"phrase": one.phrase, "score": one.score, "box": list(one.box)} for one in expected]


def test_mistakes_are_refused(vlp, owl, grounding_run, tmp_path):
    model, image = library.load(owl[0]), picture()
    for arguments, words in [
        ({"phrases": ["a mug"], "examples": {"mug": image}}, "different scales"),
        ({"examples": [image]}, "by name"),
        ({"examples": {}}, "by name"),
        ({"examples": {"mug": []}}, "1 to 100"),
        ({"examples": {"mug": [image] * 101}}, "1 to 100"),
        ({"examples": {"mug": tmp_path / "gone.jpg"}}, "gone.jpg: No such"),
    ]:
        with pytest.raises(InputError, match=words):
            model.ground(image, **arguments)
    assert "--example mug=mug.jpg" in vlp("ground", owl[0], "a.jpg", "--example=mug.jpg", status=2)
    assert model.predictor.can(GroundsExamples)
    refusal = vlp("ground", grounding_run, "a.jpg", "--example=mug=mug.jpg", status=2)
    assert "cannot find boxes from example crops. It can find boxes." in refusal
