import pytest
import requests
from fastapi.testclient import TestClient
from PIL import ExifTags, Image

import vlp
from tests.support.files import encoded, jpeg, picture
from tests.support.serving import serving
from vlp.serve.app import create_app

PHRASES = ["a red circle", "<b>dog</b>", "<img src=x>", "a ring"]


@pytest.fixture(scope="module")
def url(grounding_run):
    with serving(create_app(vlp.load(grounding_run))) as url:
        yield url


def rotated_photo():
    """300 x 500 as a viewer shows it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(picture(size=(500, 300)), exif=exif)


def ground(url, *images, **fields):
    files = [("image", (f"{number}.jpg", image)) for number, image in enumerate(images)]
    return requests.post(f"{url}/ground", {"phrases": PHRASES, **fields}, files=files)


def test_the_boxes_are_the_librarys(url, grounding_run):
    images, model = [jpeg(), rotated_photo()], vlp.load(grounding_run)
    results = ground(url, *images, threshold=0).json()["results"]
    assert [result["image"] for result in results] == ["0.jpg", "1.jpg"]
    for result, image in zip(results, images, strict=True):
        expected = model.ground(image, PHRASES, threshold=0)
        assert expected and [(one["phrase"], [one["score"], *one["box"]]) for one in result["boxes"]] == [
            (one.phrase, pytest.approx([one.score, *one.box], abs=1e-3)) for one in expected
        ]
    assert ground(url, jpeg(), threshold=1).json() == {"results": [{"image": "0.jpg", "boxes": []}]}


def test_each_kind_of_model_says_what_it_serves(url, tiny_run):
    assert requests.get(f"{url}/health").json() == {"status": "ok", "abilities": ["ground"], "threshold": 0.5}
    assert set(requests.get(f"{url}/openapi.json").json()["paths"]) == {"/ground", "/health"}
    for path in ("classify", "embed/images", "embed/texts"):
        reply = requests.post(f"{url}/{path}", files={"image": jpeg()})
        assert (reply.status_code, "serves /ground" in reply.json()["detail"]) == (404, True)
    reply = TestClient(create_app(vlp.load(tiny_run))).post("/ground", files={"image": jpeg()})
    assert (reply.status_code, "serves /classify" in reply.json()["detail"]) == (404, True)


def test_what_is_past_a_limit_or_unreadable_gets_a_4xx_that_says_why(url):
    refusals = [
        (ground(url, encoded(Image.new("1", (8000, 8000)), "PNG")), 413, "50,000,000 pixels"),
        (ground(url, jpeg(), b"not an image"), 422, "1.jpg: unreadable image"),
        (ground(url, *[jpeg()] * 17), 422, "16 images"),
        (ground(url, jpeg(), phrases="\n".join(map(str, range(101)))), 422, "100 phrases"),
        (ground(url, jpeg(), phrases=" \n"), 422, "1 to 100 phrases"),
        (ground(url, jpeg(), phrases="x" * 201), 422, "200 characters"),
        (ground(url, jpeg(), phrases="x " * 90), 422, "32 tokens"),
        (ground(url, jpeg(), threshold=2), 422, "threshold"),
        (ground(url, jpeg(), threshold="nan"), 422, "threshold"),
    ]
    for reply, status, words in refusals:
        assert (reply.status_code, words in reply.json()["detail"]) == (status, True), reply.text
