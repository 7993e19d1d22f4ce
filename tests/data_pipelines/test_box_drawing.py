import numpy as np
import pytest
from PIL import Image

from data_pipelines.fields.box_drawing import LabelledBox, draw_boxes
from data_pipelines.fields.label_layout import LabelLayout


def drawn(size, *boxes, **options):
    return np.asarray(draw_boxes(Image.new("RGB", size, "white"), boxes, **options))


def bounds(mask):
    rows, columns = mask.nonzero()
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def lettering(pixels):
    return pixels.max(2) < 128


@pytest.mark.parametrize(("side", "zoom"), [(16, 28), (640, 1), (4000, 1)])
def test_the_frame_is_on_the_box_and_the_words_are_legible_at_any_size(side, zoom):
    pixels = drawn((side, side), LabelledBox("Ag", [side // 4, side // 2, side * 3 // 4, side * 7 // 8]))
    side *= zoom
    assert pixels.shape == (side, side, 3)
    assert bounds((pixels[side // 2 :] != 255).any(2)) == (side // 4, 0, side * 3 // 4, side * 3 // 8)
    assert (pixels[side * 5 // 8, side // 2] == 255).all()
    _, top, _, bottom = bounds(lettering(pixels))
    assert max(9, side / 60) <= bottom - top <= side / 20


def test_a_phrase_keeps_its_own_colour_from_image_to_image():
    def colours(*phrases):
        boxes = [LabelledBox(phrase, [100 * n, 100, 100 * n + 50, 200]) for n, phrase in enumerate(phrases)]
        pixels = drawn((500, 300), *boxes, phrases=["cat", "dog"])
        return [tuple(pixels[150, 100 * n]) for n in range(len(phrases))]

    cat, dog, other_cat = colours("cat", "dog", "cat")
    assert cat == other_cat != dog and colours("dog") == [dog]


@pytest.mark.parametrize("xyxy", [(0, 0, 9, 9), (495, 295, 500, 300), (-50, -50, 900, 900), (499, 0, 499, 0)])
def test_a_label_at_an_edge_stays_whole(xyxy):
    middle, edge = (drawn((500, 300), LabelledBox("a red cup", box, 0.5)) for box in ((200, 100, 220, 120), xyxy))
    assert lettering(edge).sum() == lettering(middle).sum() > 0


def test_two_phrases_for_one_box_do_not_hide_each_other():
    cup, mug = (LabelledBox(phrase, (200, 100, 300, 200)) for phrase in ("cup", "mug"))
    apart = sum(lettering(drawn((500, 300), box)).sum() for box in (cup, mug))
    assert lettering(drawn((500, 300), cup, mug)).sum() == pytest.approx(apart, rel=0.1)


@pytest.mark.parametrize("corner", [(0, 0), (200, 100), (490, 290)])
def test_many_labels_of_one_place_are_all_whole(corner):
    boxes = [LabelledBox(f"thing {n}", (*corner, corner[0] + 10, corner[1] + 10)) for n in range(20)]
    apart = sum(lettering(drawn((500, 300), box)).sum() for box in boxes)
    assert lettering(drawn((500, 300), *boxes)).sum() == pytest.approx(apart, rel=0.03)


def test_on_a_crowded_picture_labels_are_left_out_and_never_overlap():
    corners = np.random.default_rng(0).integers(180, size=(300, 2)).tolist()
    frames = [(x, y, x + 20, y + 20) for x, y in corners]
    layout, covered = LabelLayout((200, 200), frames), np.zeros((200, 200), int)
    places = [layout.place(frame, 50, 16) for frame in frames]
    for left, top, right, bottom in filter(None, places):
        covered[top:bottom, left:right] += 1
    assert None in places and covered.max() == 1 and covered.sum() == 50 * 16 * sum(map(bool, places)) > 20_000


@pytest.mark.parametrize("phrase", ["", "two\nlines\0\x1b", "\udcff", "猫 قطة 🐈", "W" * 2_000_000], ids=len)
def test_any_text_gives_one_line_inside_the_image(phrase):
    _, top, right, bottom = bounds(lettering(drawn((500, 300), LabelledBox(phrase, (200, 100, 300, 200), 0.5))))
    assert right < 500 and bottom - top <= 16
