import pytest

from vlp.hub.privacy import public_settings
from vlp.methods.settings import DualSettings, GroundedSettings


@pytest.mark.parametrize(
    "image",
    [
        {"kind": "timm", "name": "vit_base_patch16_224.augreg2_in21k_ft_in1k"},
        {"kind": "transformers", "config": {"model_type": "vit", "activation": {"name": "gelu"}}},
    ],
)
def test_a_towers_design_is_shared_as_it_is(image):
    settings = DualSettings(image=image)
    assert DualSettings(**public_settings(settings)) == settings


def test_a_setting_that_an_empty_name_turns_off_stays_off():
    settings = GroundedSettings(head={"kind": "detr", "anchors": "boxes", "pretrained": ""})
    assert GroundedSettings(**public_settings(settings)) == settings
