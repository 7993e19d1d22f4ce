"""The pictures of `vlp inspect --sheet`, for data with boxes."""

from random import Random

from PIL import Image

from data_pipelines.fields.box_drawing import PAGE_SIDE
from data_pipelines.sample import Box, Sample
from tests.support.files import encoded
from vlp.families.grounding.preview import stored_sample


def test_a_class_keeps_its_colour_from_one_picture_to_the_next():
    image = encoded(Image.new("RGB", (PAGE_SIDE, PAGE_SIDE)), "PNG")

    def colours(large, small):
        boxes = (Box((10, 100, 200, 400), label=large), Box((300, 200, 400, 300), label=small))
        picture, _ = stored_sample(Sample("a", image, boxes=boxes, classes=("cat", "dog")), Random(0))
        return {large: picture.getpixel((11, 250)), small: picture.getpixel((301, 250))}

    first = colours(0, 1)
    assert first == colours(1, 0) and first[0] != first[1]
