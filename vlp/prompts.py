"""The prompts that labels are put in."""

from collections.abc import Sequence

from data_pipelines.errors import InputError

IMAGENET = "imagenet"


def check_templates(templates: Sequence[str]) -> None:
    if not templates:
        raise InputError("Give at least one template.")
    for template in templates:
        if "{}" not in template and template != IMAGENET:
            raise InputError(f"The template {template[:200]!r} has no {{}} to put the label in.")


def expanded_templates(templates: str | Sequence[str]) -> tuple[str, ...]:
    """The name `imagenet` stands for the 80 templates of Radford et al. (2021)."""
    listed = [templates] if isinstance(templates, str) else list(templates)
    check_templates(listed)
    if IMAGENET in listed:
        from open_clip import OPENAI_IMAGENET_TEMPLATES

        listed = [one for one in listed if one != IMAGENET] + [fill("{}") for fill in OPENAI_IMAGENET_TEMPLATES]
    return tuple(listed)
