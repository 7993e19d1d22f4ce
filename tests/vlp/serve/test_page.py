"""The served pages in Chromium. Each test takes one tab through many faults of a kind, since a tab is slow to open."""

import json
import re
import shlex
import shutil
import subprocess
from itertools import combinations

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

import vlp
from data_pipelines.images.decoding import decode
from tests.support.browser import SCREENS, on_screen, opened, scrolls_sideways
from tests.support.files import encoded, jpeg, picture
from tests.support.runs import ROOT
from tests.support.serving import serving
from vlp.search import Embeddings
from vlp.serve.app import create_app

pytestmark = pytest.mark.parametrize("screen", SCREENS)
MARKUP = '<img src=x onerror="alert(1)"> & <b>dog</b>'
LABELS = ["cat", "a red circle, or a ring", MARKUP]
PHRASES = ["a red circle", "<b>dog</b>", "a ring"]


@pytest.fixture(scope="module")
def contrastive(tiny_run, index):
    with serving(create_app(vlp.load(tiny_run), "sesame", name="<i>mine</i>", index=Embeddings(index))) as url:
        yield url


@pytest.fixture(scope="module")
def grounding(grounding_run):
    with serving(create_app(vlp.load(grounding_run))) as url:
        yield url


@pytest.fixture(scope="module")
def fusion(fused_run):
    with serving(create_app(vlp.load(fused_run))) as url:
        yield url


def choose(page, content, name="a.jpg"):
    page.set_input_files("#file", {"name": name, "mimeType": "application/octet-stream", "buffer": content})


def says(page, words):
    expect(page.locator("#status")).to_contain_text(words)
    assert on_screen(page.locator("#status")) and not scrolls_sideways(page)


def answer_with(page, route, **result):
    page.route(f"**/{route}", lambda request: request.fulfill(json={"results": [result]}))


def held(page, route, action):
    """Does `action`, and gives its request to `route`, which waits for the test to answer it."""
    requests = []
    page.route(f"**/{route}", lambda request: requests.append(request), times=1)
    action()
    while not requests:
        page.wait_for_timeout(10)
    return requests[0]


def rectangles(page, selector):
    """Of the visible elements, as xyxy fractions of the picture."""
    script = (
        "all => all.filter(e => !e.hidden).map(e => e.getBoundingClientRect()).map(r => [r.x, r.y, r.right, r.bottom])"
    )
    ((x0, y0, x1, y1),) = page.eval_on_selector_all("#preview", script)
    return (np.reshape(page.eval_on_selector_all(selector, script), (-1, 4)) - [x0, y0] * 2) / ([x1 - x0, y1 - y0] * 2)


def bars(page):
    return page.eval_on_selector_all(".bar", "all => all.map(bar => bar.offsetWidth / bar.parentNode.offsetWidth)")


def test_the_key_the_keyboard_scores_and_search(browser, contrastive, tiny_run, index, screen):
    model = vlp.load(tiny_run)
    with opened(browser, contrastive, screen) as page:
        expect(page.locator("#model")).to_have_text("<i>mine</i>")
        says(page, "needs its API key")
        for _ in range(3):  # The link, the tasks, the text.
            page.keyboard.press("Tab")
        page.keyboard.type("a ring\n")
        for key, words in (("wrong", "Type the one that it was"), ("sésame", "key is wrong."), ("sesame", "ASCII")):
            says(page, words)
            expect(page.locator("#key")).to_be_focused()
            page.keyboard.insert_text(key)
            page.keyboard.press("Enter")
        says(page, "No picture for 1 of the nearest 6")
        matches = Embeddings(index).nearest(model.embed_texts("a ring")[0], 6)
        expect(page.locator(".key")).to_have_text([match.key for match in matches])
        assert page.eval_on_selector_all("figure img", "all => all.map(image => image.naturalWidth)") == [40] * 5
        assert on_screen(page.locator("figure").first) and "<b>photo</b>" in page.inner_text("#results")
        page.fill("#line", "a bar")
        assert not page.locator("figure").count()

        files = (
            "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a')); return d }"
        )
        page.dispatch_event("#line", "drop", {"dataTransfer": page.evaluate_handle(files, list(jpeg(3)))})
        expect(page.locator("figcaption").first).to_contain_text("1.0003.jpg")

        page.press("[value=similar]", "ArrowRight")
        assert not page.locator("figure").count()
        page.fill("#lines", "\n".join(LABELS))
        page.press("#lines", "Control+Enter")
        says(page, "add up to 1")
        expected = model.classify(jpeg(3), LABELS)
        expect(page.locator(".label")).to_have_text([prediction.label for prediction in expected])
        assert bars(page) == pytest.approx([prediction.score for prediction in expected], abs=0.01)
        assert on_screen(page.locator(".bar").first) and not page.locator("b, i, img:not(#preview)").count()


def test_results_belong_to_the_present_input(browser, fusion, fused_run, tmp_path, screen):
    model, file = vlp.load(fused_run), tmp_path / "a.jpg"
    with opened(browser, fusion, screen) as page:
        page.click("#run")
        says(page, "Choose an image, and type a question.")
        file.write_bytes(jpeg(1))
        preview = held(page, "preview", lambda: page.set_input_files("#file", file))
        page.fill("#line", "what?")  # Typing must not cost the picture.
        preview.continue_()
        expect(page.locator("#preview")).to_be_visible()
        file.write_bytes(jpeg(2, (30, 60)))  # The page goes on with the bytes that it shows.
        page.click("#run")
        expect(page.locator(".label")).to_have_text([answer.label for answer in model.answer(jpeg(1), "what?")])
        page.fill("#line", "which?")
        assert not page.locator(".label").count() and page.inner_text("#status") == "Press Answer."

        late_results = {"json": {"results": [{"predictions": [{"label": "late", "score": 1}]}]}}
        for number, late in enumerate((late_results, {"status": 502})):
            request = held(page, "answer", lambda: page.click("#run"))
            with page.expect_event("requestfailed"):
                page.fill("#line", f"which {number}?")
            request.fulfill(**late)
            assert not page.locator(".label").count() and page.inner_text("#status") == "Press Answer."

        page.check("[value=caption]")
        page.set_input_files("#file", file)
        expect(page.locator(".caption")).to_have_text(model.caption(file))
        expect(page.locator("#preview")).to_have_js_property("naturalHeight", 60)
        assert page.input_value("#file") == ""  # Or a real browser would ignore the same file's next choice.
        choose(page, b"not an image", "notes.txt")
        says(page, "notes.txt: unreadable image")
        assert not page.locator(".caption").count() and page.locator("#preview").is_hidden()

        page.check("[value=classify]")
        page.fill("#lines", "cat\ndog")
        answer_with(page, "classify", predictions=[{"label": "cat", "score": 2e-6}, {"label": "dog", "score": 1e-7}])
        choose(page, jpeg())
        says(page, "perhaps none fits")
        assert bars(page) == [0, 0] and page.locator(".score").all_inner_texts() == ["<0.0001"] * 2


def test_each_failure_of_the_server_has_its_own_message(browser, fusion, screen):
    with opened(browser, fusion, screen) as page:
        page.route("**/health", lambda request: request.abort())
        page.clock.install()
        page.reload()
        page.check("[value=caption]")
        held(page, "preview", lambda: choose(page, jpeg())).abort()
        says(page, "could not be reached")
        for reply, words in (
            ({"status": 502, "body": "<h1>Bad Gateway</h1>"}, "HTTP 502. Check that vlp serve is running"),
            ({"body": "<h1>Sign in</h1>", "content_type": "text/html"}, "sign in"),
            ({"status": 503, "json": {"detail": "The queue is full."}}, "The queue is full."),
        ):
            held(page, "caption", lambda: page.click("#run")).fulfill(**reply)
            says(page, words)
        stalled = held(page, "caption", lambda: page.click("#run"))
        page.clock.fast_forward(11_000)
        says(page, "No answer after 10 seconds")
        page.clock.fast_forward(110_000)
        says(page, "no answer in 120 seconds")
        stalled.abort()
        page.click("#run")
        expect(page.locator(".caption")).to_be_attached()


def test_boxes_sit_on_the_pixels_that_the_model_saw(browser, grounding, grounding_run, screen):
    model, exif, photo = vlp.load(grounding_run), Image.Exif(), picture(size=(500, 300))
    exif[ExifTags.Base.Orientation] = 6
    files = {f"a.{format}": encoded(photo, format, exif=exif) for format in ("JPEG", "WEBP", "TIFF")}
    files["a.heic"] = (ROOT / "tests/support/portrait.heic").read_bytes()
    with opened(browser, grounding, screen) as page:
        page.fill("#lines", "\n".join(PHRASES))
        page.fill("#threshold", "0")
        for name, content in files.items():
            choose(page, content, name)
            says(page, "with a score of 0.00 or more")
            viewed, boxes = decode(content), [box.box for box in model.ground(content, PHRASES, threshold=0)]
            assert rectangles(page, ".box")[::-1] == pytest.approx(np.divide(boxes, viewed.size * 2), abs=0.02), name
            script = "async image => [...new Uint8Array(await (await fetch(image.src)).arrayBuffer())]"
            shown = decode(bytes(page.eval_on_selector("#preview", script)))
            assert np.abs(np.asarray(shown, float) - np.asarray(viewed)).mean() < 8, name
            assert on_screen(page.locator("#preview")) and on_screen(page.locator("#threshold"))
        assert "<b>dog</b>" in page.inner_text("#results") and not page.locator("b").count()


def test_a_photo_past_a_limit_is_shrunk_or_named_with_a_remedy(browser, grounding, tmp_path, screen):
    photo = jpeg(size=(2560, 1280))
    for name, start in (("big.jpg", photo), ("big.tiff", encoded(picture(), "TIFF"))):
        (tmp_path / name).write_bytes(start + bytes(20 << 20))
    with opened(browser, grounding, screen) as page:
        page.fill("#lines", "cat")
        answer_with(page, "ground", boxes=[{"phrase": "cat", "score": 0.9, "box": [512, 512, 1024, 1024]}])
        page.set_input_files("#file", tmp_path / "big.jpg")
        says(page, "1 box ")
        assert page.inner_text("#file-name") == "big.jpg, shrunk to 2048 × 1024"  # noqa: RUF001
        assert rectangles(page, ".box")[0] == pytest.approx([0.25, 0.5, 0.5, 1], abs=0.01)
        held(page, "preview", lambda: choose(page, photo, "refused.jpg")).fulfill(status=413, body="Too large")
        expect(page.locator("#file-name")).to_contain_text("refused.jpg, shrunk")
        page.set_input_files("#file", tmp_path / "big.tiff")
        says(page, "big.tiff is too large to send, and this browser cannot shrink it. Save it as a JPEG")


def test_the_slider_filters_at_once_and_labels_keep_apart(browser, grounding, screen):
    crowd = [{"phrase": "cat", "score": 0.618 - n / 100, "box": [300 + n, n, 400, 200 + n]} for n in range(11)]
    with opened(browser, grounding, screen) as page:
        answer_with(page, "ground", boxes=[*crowd, {"phrase": "dog", "score": 0.499, "box": [0, 0, 90, 90]}])
        page.fill("#lines", "cat\ndog\nbus")
        choose(page, jpeg(size=(400, 300)))
        says(page, "Not found: “dog”, “bus”. Lower the threshold")
        assert page.locator(".score").all_inner_texts() == ["11 boxes, best 0.61", "not found, best 0.49", "not found"]
        tags = rectangles(page, ".tag")
        assert len(tags) >= 3 and tags.min() > -0.002 and tags.max() < 1.002
        assert not any(
            (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) > 0.001).all() for a, b in combinations(tags, 2)
        )
        page.route("**/ground", lambda request: request.abort())
        page.press("#threshold", "ArrowLeft")
        assert (page.inner_text("#threshold-value"), page.locator(".box").count()) == ("0.49", 12)
        page.press("#threshold", "End")
        says(page, "Nothing found: no box scores 1.00 or more.")
        page.press("#threshold", "Home")
        assert page.locator(".box").count() == 12
        page.fill("#lines", "cow")
        page.press("#threshold", "ArrowRight")
        assert not page.locator(".box, .label").count()


def test_the_reference_works_offline_and_its_forms_and_commands_are_right(browser, contrastive, tmp_path, screen):
    (tmp_path / "a.jpg").write_bytes(jpeg())
    with opened(browser, contrastive, screen, "dark") as page:
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        page.click("text=API")
        page.fill("#key", "sesame")

        def reply(path):
            section = page.locator(f"[id='{path}']")
            section.locator("button").click()
            expect(section.locator(".notice")).to_have_text("HTTP 200")
            assert on_screen(section.locator(".notice")) and not scrolls_sideways(page)
            return json.loads(section.locator(".response").inner_text()), section.locator(".curl").inner_text()

        page.set_input_files("[id='/classify/image']", tmp_path / "a.jpg")
        page.fill("[id='/classify/labels']", "\n".join(labels := [*LABELS, "@it's"]))
        response, command = reply("/classify")
        assert {prediction["label"] for prediction in response["results"][0]["predictions"]} == set(labels)
        words = shlex.split(command.replace("$VLP_API_KEY", "sesame"))
        if shutil.which("curl"):
            assert json.loads(subprocess.run(words, cwd=tmp_path, capture_output=True, check=True).stdout) == response
        page.fill("[id='/classify/labels']", "cat")
        assert not page.locator(".response").count()
        page.fill("[id='/embed/texts/texts']", "a cat\na dog")
        assert len(reply("/embed/texts")[0]["embeddings"]) == 2
        assert reply("/health")[0]["status"] == "ok"
        assert all(url.startswith(contrastive) for url in urls)


def test_a_model_with_classes_needs_no_phrases(browser, grounding_run, screen):
    model = vlp.load(grounding_run)
    model.module.settings = model.module.settings.model_copy(update={"classes": PHRASES, "threshold": 0.0})
    with serving(create_app(model)) as url, opened(browser, url, screen) as page:
        choose(page, jpeg())
        says(page, "with a score of 0.00 or more")
        rows = page.locator(".rows li").all_inner_texts()
        assert all(row.startswith(name) for row, name in zip(rows, PHRASES, strict=True))
        page.fill("#lines", "a cat")
        page.click("#run")
        expect(page.locator(".rows li")).to_have_text([re.compile("^a cat")])
