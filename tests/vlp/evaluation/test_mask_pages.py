"""The reports of the segmentation tasks in Chromium."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.support.browser import SCREENS, scrolls_sideways, viewer
from tests.support.given_masks import scored
from tests.vlp.evaluation.test_pages import FONT_SIZES
from tests.vlp.evaluation.test_segmentation import WIDTH, block, box, dataset_of
from vlp.evaluation.comparison import ModelScores
from vlp.evaluation.report.page import write_report
from vlp.evaluation.tasks.segmentation import panoptic


@pytest.mark.parametrize("screen", SCREENS)
def test_the_report_has_each_class_and_shows_both_masks(tmp_path, screen):
    data = dataset_of(["sky", "<i>cat", "yak"], [box(0, block(50, 60)), box(1, block(0, 20))])
    given = {"sky": [(block(50, 60), 0.9)], "<i>cat": [(block(10, 30), 0.9)]}
    result = scored(panoptic.evaluate, lambda _, name: given.get(name), data)
    result.protocol.update(task="panoptic-segmentation", data=data.name)
    write_report(tmp_path / "a.html", [ModelScores("runs/model", result, [(data, result)])])
    with viewer() as view:
        page = view((tmp_path / "a.html").as_uri(), screen)
        assert not scrolls_sideways(page) and min(page.locator("main *").evaluate_all(FONT_SIZES)) >= 12
        assert [text.strip() for text in page.locator(".classes td[dir]").all_inner_texts()] == ["<i>cat", "sky"]
        assert "Missed: <i>cat. The nearest mask is <i>cat, with an IoU of 0.33." in page.inner_text("figcaption")
        pixels = np.asarray(Image.open(io.BytesIO(page.locator("figure img").first.screenshot())).convert("RGB"))
    strips = [strip.mean((0, 1)) for strip in np.array_split(pixels, WIDTH // 10, 1)]
    # Green, blue and pink: only the true mask, both, and only the model's.
    assert [strips[0].argmax(), strips[1].argmax(), strips[2].argmin()] == [1, 2, 1]
