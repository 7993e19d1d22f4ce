"""A run's report and the comparison in Chromium, on a desktop and on a phone."""

import re

import pytest

from tests.support import runs
from tests.support.browser import SCREENS, on_screen, scrolls_sideways, viewer
from tests.support.made_up_runs import history
from vlp.report.page import write_comparison, write_run_report

pytestmark = pytest.mark.parametrize("screen", SCREENS)

# For each piece of text: its size on the screen, its contrast with what lies behind it (WCAG), and the text.
TEXTS = """() => {
  const luminance = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(value => ((value / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0.05);
  const behind = element => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
  };
  const hasText = element => [...element.childNodes].some(node => node.nodeType === 3 && node.data.trim());
  return [...document.querySelectorAll("main *:not(title)")].filter(hasText).map(element => {
    const style = getComputedStyle(element), scale = element.getScreenCTM?.().a ?? 1;
    const ratio = luminance(element.getScreenCTM ? style.fill : style.color) / luminance(behind(element));
    return [parseFloat(style.fontSize) * scale, Math.max(ratio, 1 / ratio), element.textContent];
  });
}"""
BROKEN_NUMBERS = """() => [...document.querySelectorAll("td, td *")].flatMap(cell => [...cell.childNodes])
  .filter(node => node.nodeType === 3 && /^[\\d\\s.,%e()to\\u2013-]+$/.test(node.data)).filter(node => {
    const range = document.createRange();
    range.selectNode(node);
    return new Set([...range.getClientRects()].map(box => box.top)).size > 1;
  }).map(node => node.data)"""
PENS = "lines => lines.map(line => getComputedStyle(line).stroke + getComputedStyle(line).strokeDasharray)"


@pytest.fixture(scope="module")
def view():
    with viewer() as function:
        yield function


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    single = {
        "learned": {"scores": {"imagenet": [0.1, 0.6, 0.8], "cifar": [0.1, 0.5, 0.7], "pets": [0.1, 0.2, 0.3]}},
        "flat": {"scores": {"matching": [0.501, 0.5], "zero": [0, 0]}, "chance": None, "images": None},
        "overfits": {"scores": {"imagenet": [0.1, 0.8, 0.6]}, "finished": False},
    }
    for name, run in single.items():
        write_run_report(folder / f"{name}.html", history(folder / name, **run), [])
    sweep = [
        history(
            folder / f"sweep/a-rather-long-name-{number}",
            f"optim.lr={(number + 1) * 1.25e-5:g}",
            f"data.train={'far/' * 60}part-{number % 2}/shards",
            runs.CONVOLUTIONAL if number == 19 else f"model.image.layers={number + 1}",
            scores={"imagenet" if number < 18 else f"own-{number}": [0.1, 0.2 + number / 30]},
            finished=number != 3,
        )
        for number in range(20)
    ]
    write_comparison(folder / "twenty.html", sweep)
    write_comparison(folder / "three.html", [*sweep[:2], sweep[19]])
    return {path.stem: path.as_uri() for path in folder.glob("*.html")}


def chart(page, title):
    return page.locator(".chart").filter(has=page.get_by_role("heading", name=title, exact=True))


def test_the_score_the_verdict_and_the_bottleneck_are_on_the_first_screen(view, urls, screen):
    page = view(urls["learned"], screen)
    parts = [page.locator(selector).first for selector in ("#verdict", ".score", "#bottleneck")]
    assert all(map(on_screen, parts))
    verdict, score, bottleneck = (" ".join(part.inner_text().split()) for part in parts)
    assert verdict.startswith("The model learned. On imagenet, top1 went from 10.0% to 80.0%")
    assert score == "imagenet 80.0% top1 95% interval 77.4 to 82.4 at the start 10.0% chance 10.0%"
    assert bottleneck.startswith("The bottleneck is computing") and "64% computing" in bottleneck
    assert bottleneck.endswith("Waiting for data also takes 36%. Try data.workers=2 (now 1).")
    assert re.findall(r"([\d.]+) samples a second", page.locator("main").text_content()) == ["403"]


def test_a_score_is_drawn_inside_its_interval_above_a_chance_line_with_a_legend(view, urls, screen):
    page = view(urls["learned"], screen)
    drawn = chart(page, "imagenet/top1")
    band, chance = (drawn.locator(f".plot {part}").bounding_box() for part in (".band", ".chance"))
    dots = [dot.bounding_box() for dot in drawn.locator("circle").all()]
    start, _, end = (dot["y"] + dot["height"] / 2 for dot in dots)
    assert band["y"] < end < start < band["y"] + band["height"] and chance["y"] == pytest.approx(start, abs=1.5)
    assert drawn.locator(".legend li").all_inner_texts() == ["top1", "95% interval", "chance, 10.0%"]


def test_a_tiny_change_is_drawn_flat_and_no_score_is_negative(view, urls, screen):
    page = view(urls["flat"], screen)
    start, end = (dot.bounding_box()["y"] for dot in chart(page, "matching/top1").locator("circle").all())
    assert 0 < end - start < 3
    assert chart(page, "zero/top1").locator("text.y").all_text_contents()[0] == "0%"


def test_an_unfinished_run_is_marked_and_its_warning_can_be_typed(view, urls, screen):
    page = view(urls["overfits"], screen)
    assert page.locator("header .badge").all_inner_texts() == ["Unfinished", "1 warning"]
    assert page.locator(".notice.warning code").all_inner_texts() == ["result.keep=best"]


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("name", ["overfits", "twenty"])
def test_all_text_is_legible_and_the_page_fits(view, urls, screen, theme, name):
    page = view(urls[name], screen, theme)
    texts = page.evaluate(TEXTS)
    assert len(texts) > 100 and [text for size, contrast, text in texts if size < 12 or contrast < 4.5] == []
    assert not scrolls_sideways(page)


def test_twenty_runs_can_be_told_apart(view, urls, screen):
    page = view(urls["twenty"], screen)
    assert on_screen(page.locator("#verdict")) and page.evaluate(BROKEN_NUMBERS) == []
    names = page.locator("#runs .run").all_inner_texts()
    assert len(names) == 20 and [name for name in names if "Unfinished" in name] == [names[3]]
    headings, cells = (page.locator("#runs tr").nth(n).locator("th, td").all_inner_texts() for n in (0, -1))
    last_run = {heading.strip(): " ".join(cell.split()) for heading, cell in zip(headings, cells, strict=True)}
    assert last_run["imagenet/top1"] == "\N{EN DASH}" and "own-18/top1" not in last_run
    assert last_run["Other score"] == "own-19/top1 83.3% (80.9 to 85.5)"
    legend, lines = page.locator(".legend.runs").first, chart(page, "training loss").locator(".series")
    pens = lines.locator(".line").evaluate_all(PENS)
    assert len(set(pens)) == 20 and legend.locator(".line").evaluate_all(PENS) == pens
    legend.locator("li").nth(12).focus()
    opacities = lines.evaluate_all("lines => lines.map(line => getComputedStyle(line).opacity)")
    assert [number for number, opacity in enumerate(opacities) if opacity == "1"] == [12]


@pytest.mark.parametrize("name", ["three", "twenty"])
def test_every_difference_between_recipes_is_shown(view, urls, screen, name):
    page = view(urls[name], screen)
    shown = page.locator("#differences").inner_text()
    for text in ("model.image.layers", "model.image.width", "test_efficientnet", "/part-0/", "/part-1/"):
        assert text in shown
    assert "train.batch_size" not in shown
