"""The field of captions that a model wrote. They are kept apart from a sample's own, which are the references."""

from typing import Any

from data_pipelines.fields.base import FieldType, SampleMembers, StoredSample, as_texts
from data_pipelines.fields.captions import named_captions
from data_pipelines.sample import GeneratedCaption, Sample

_KEY = "generated_captions"


class GeneratedCaptionsField(FieldType):
    """Stored in the JSON alone, under a key that no reader takes for the sample's own captions."""

    def is_in(self, sample: Sample) -> bool:
        return bool(sample.generated_captions)

    def read(self, stored: StoredSample, attributes: dict[str, Any]) -> None:
        if stored.generated_caption_columns:
            texts = tuple(named_captions(stored, stored.generated_caption_columns))
            attributes["generated_captions"] = tuple(map(GeneratedCaption, texts))
            if not stored.caption_columns:  # Recaptioned shards often have the generated caption as their `.txt`.
                attributes["captions"] = tuple(text for text in attributes["captions"] if text not in texts)
        elif entries := stored.metadata.get(_KEY):
            attributes["generated_captions"] = _parsed(entries)

    def write(self, sample: Sample, members: SampleMembers) -> None:
        if sample.generated_captions:
            members.metadata[_KEY] = [caption._asdict() for caption in sample.generated_captions]


def _parsed(entries: object) -> tuple[GeneratedCaption, ...]:
    """Other tools' shards may have plain texts under the same key."""
    captions = list[GeneratedCaption]()
    for entry in entries if isinstance(entries, list) else [entries]:
        values = entry if isinstance(entry, dict) else {"text": entry}
        model = next(iter(as_texts(values.get("model"))), None)
        captions += [GeneratedCaption(text, model) for text in as_texts(values.get("text"))]
    return tuple(captions)
