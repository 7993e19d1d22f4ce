"""Renders self-contained HTML pages from Jinja2 templates. Every value is escaped, so a user's text stays text."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from data_pipelines.outputs import FileKind, page_mark, writing_file

Tone = Literal["good", "warning", "bad", "neutral"]


class Verdict(NamedTuple):
    """The line that opens a report: a conclusion in a few words, and the sentences that support it."""

    tone: Tone
    label: str
    evidence: str
    command: str = ""
    """Something to type, which ends the evidence."""

    def __str__(self) -> str:
        return f"{self.label}. {self.evidence} {self.command}".strip()


def render_page(package: str, template: str, mark: str = "<!doctype html>", **values: Any) -> str:
    """Renders a template of `package`'s templates/ folder, which extends our base.html and may import our macros."""
    return _environment(package).get_template(template).render(mark=mark, **values)


def write_page(path: Path, kind: FileKind, command: str, package: str, template: str, **values: Any) -> None:
    """Writes a rendered page to `path`, marked as the output of `vlp COMMAND`."""
    html = render_page(package, template, page_mark(command), **values)
    with writing_file(path, kind) as scratch:
        scratch.write_text(html, encoding="utf-8", errors="replace")


@cache
def _environment(package: str) -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("data_pipelines")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_url"] = _data_url
    return environment


def _data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
