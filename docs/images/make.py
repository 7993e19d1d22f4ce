"""Makes the README's two pictures from generated scenes: `python -m docs.images.make`, after `make setup`.

It trains `demo` and `demo-mdetr` into runs/, unless they are there. The scenes are the first of the test split with
three things that a phrase singles out, so none is picked for its result.
"""

import io
from collections import Counter
from itertools import count, islice
from pathlib import Path

from PIL import Image

import vlp
from data_pipelines.fields.box_drawing import LabelledBox, page_picture
from data_pipelines.synthetic.splits import scene
from tests.support.browser import chromium, opened

SCENES, GAP = 3, 12
FIRST_SCREEN = {"x": 0, "y": 0, "width": 1280, "height": 656}


def report():
    page_file = vlp.fit("demo", {"out": "runs/demo"}).folder.resolve() / "report.html"
    with chromium() as browser, opened(browser, page_file.as_uri()) as page:
        return Image.open(io.BytesIO(page.screenshot(clip=FIRST_SCREEN)))


def phrases_of(sample):
    """For each thing, the longest phrase that names it alone."""
    boxes_named = Counter(span for box in sample.boxes for span in box.spans)
    own = ([sample.captions[span.caption] for span in box.spans if boxes_named[span] == 1] for box in sample.boxes)
    return [max(phrases, key=len) for phrases in own if phrases]


def grounding():
    model = vlp.fit("demo-mdetr", {"out": "runs/demo-mdetr"}).model
    samples = (scene("refs-test", number) for number in count())
    pictures = []
    for sample in islice((sample for sample in samples if len(phrases_of(sample)) == 3), SCENES):
        best = [model.ground(sample.image, [phrase], threshold=0)[0] for phrase in phrases_of(sample)]
        boxes = [LabelledBox(detection.phrase, detection.box, detection.score) for detection in best]
        pictures.append(page_picture(Image.open(io.BytesIO(sample.image)), boxes))
    side = pictures[0].width
    strip = Image.new("RGB", (SCENES * (side + GAP) - GAP, side), "white")
    for place, picture in enumerate(pictures):
        strip.paste(picture, (place * (side + GAP), 0))
    return strip


if __name__ == "__main__":
    for draw in (report, grounding):
        draw().save(Path(__file__).with_name(f"{draw.__name__}.png"), optimize=True)
