"""Pictures with their captions on one sheet."""

import base64
import html
import io
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from data_pipelines.errors import InputError
from data_pipelines.files import atomic

_COLUMNS, _CELL, _GAP, _LINES, _LINE_HEIGHT = 8, 224, 8, 3, 15
GALLERY_STYLE = (
    "body{font:14px system-ui,sans-serif;margin:24px}.gallery{display:flex;flex-wrap:wrap;gap:12px}"
    "figure{margin:0;width:224px;overflow-wrap:anywhere;white-space:pre-line}"
    "figure img{width:224px;height:224px;object-fit:contain;image-rendering:pixelated}"
)

Captioned = tuple[Image.Image, str]


def check_sheet_name(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".html"):
        raise InputError(f"{path}: a contact sheet's name ends in .png, .jpg or .html.")


def write_sheet(path: Path, pictures: Sequence[Captioned]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch:
        if path.suffix.lower() == ".html":
            head = f'<!doctype html><meta charset="utf-8"><title>Samples</title><style>{GALLERY_STYLE}</style>'
            scratch.write_text(head + gallery(pictures), encoding="utf-8", errors="replace")
        else:
            _drawn(pictures).save(scratch, "PNG" if path.suffix.lower() == ".png" else "JPEG")


def gallery(pictures: Iterable[Captioned]) -> str:
    """HTML that needs no other file."""
    figures = []
    for image, caption in pictures:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=90, subsampling=0)
        source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        figures.append(
            f'<figure><img alt="" src="{source}"><figcaption dir="auto">{html.escape(caption)}</figcaption></figure>'
        )
    return f'<div class="gallery">{"".join(figures)}</div>'


def _drawn(pictures: Sequence[Captioned]) -> Image.Image:
    step_x, step_y = _CELL + _GAP, _CELL + _LINES * _LINE_HEIGHT + 2 * _GAP
    rows = -(-len(pictures) // _COLUMNS)
    sheet = Image.new("RGB", (min(len(pictures), _COLUMNS) * step_x + _GAP, rows * step_y + _GAP), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (image, caption) in enumerate(pictures):
        x, y = number % _COLUMNS * step_x + _GAP, number // _COLUMNS * step_y + _GAP
        # Enlarged without smoothing, to show how few pixels a small model gets.
        resample = Image.Resampling.NEAREST if image.width < _CELL else Image.Resampling.LANCZOS
        sheet.paste(image.resize((_CELL, _CELL), resample), (x, y))
        for line, text in enumerate(textwrap.wrap(caption[:500], 36, max_lines=_LINES, placeholder=" ...")):
            pen.text((x, y + _CELL + 3 + line * _LINE_HEIGHT), text, "black", font_size=12)
    return sheet
