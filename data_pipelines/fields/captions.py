"""The captions field, and the members and JSON keys in which other tools' shards keep captions."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from data_pipelines.errors import UnusableSample
from data_pipelines.fields.base import FieldType, SampleMembers, StoredSample, as_texts
from data_pipelines.sample import Sample

CAPTION_EXTENSIONS = ("txt", "text", "caption")
CAPTION_KEYS = ("caption", "text", "txt", "alt_text", "sentence", "sentences", "prompt", "description")
TEXT_ENDINGS = ("", ".txt", ".json")
MAX_TEXT_BYTES = 16 << 20  # Parsed JSON can take twenty times its size.


class CaptionsField(FieldType):
    """Texts that describe the image. The first is also written as `.txt`, for readers that do not know our JSON."""

    def is_in(self, sample: Sample) -> bool:
        return bool(sample.captions)

    def read(self, stored: StoredSample, attributes: dict[str, Any]) -> None:
        if stored.caption_columns:
            attributes["captions"] = tuple(named_captions(stored, stored.caption_columns))
        else:
            attributes["captions"] = _usual_captions(stored.by_extension, stored.metadata)

    def write(self, sample: Sample, members: SampleMembers) -> None:
        members.metadata["captions"] = sample.captions
        if sample.captions:
            members.text_files["txt"] = sample.captions[0].encode(errors="replace")


def check_text_size(data: bytes) -> None:
    if len(data) > MAX_TEXT_BYTES:
        raise UnusableSample("too large", f"the limit for a text or JSON is {MAX_TEXT_BYTES:,} bytes")


def _usual_captions(by_extension: dict[str, bytes], metadata: dict[str, Any]) -> tuple[str, ...]:
    named = {key.lower(): value for key, value in metadata.items()}
    if listed := as_texts(named.get("captions")):
        return listed
    for extension in CAPTION_EXTENSIONS:
        if text := by_extension.get(extension, b"").decode("utf-8-sig").strip():
            return (text,)
    return next(filter(None, (as_texts(named.get(key)) for key in CAPTION_KEYS)), ())


def named_captions(stored: StoredSample, columns: Sequence[str]) -> Iterator[str]:
    """The column `long` is the member `a.long`, `a.long.txt` or `a.long.json`, or else that key of `a.json`."""
    files = {name.lower(): data for name, data in stored.by_name.items()}
    values = {key.lower(): value for key, value in stored.metadata.items()}
    for column in (column.removeprefix(".").lower() for column in columns):
        names = (f"{key.lower()}.{column}{end}" for key in (stored.key, stored.webdataset_key) for end in TEXT_ENDINGS)
        name = next((name for name in names if name in files), None)
        if name is None:
            yield from as_texts(values.get(column))
            continue
        check_text_size(files[name])
        content = json.loads(files[name]) if name.endswith(".json") else files[name].decode("utf-8-sig")
        yield from _usual_captions({}, content) if isinstance(content, dict) else as_texts(content)
