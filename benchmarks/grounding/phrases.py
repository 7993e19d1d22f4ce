"""Compares the phrases that `vlp label` asks its teacher about with spaCy's parts of speech.

    python -m benchmarks.grounding.phrases DATA...

DATA has captions, of which the first 2,000 are read. Needs spaCy and its model en_core_web_sm.
"""

import sys
from itertools import islice

from grounding.labelling.candidate_phrases import candidate_groups

CAPTIONS = 2000


def compare(captions, tagged, groups_of=candidate_groups):
    """`tagged` has each caption's words as (end, part of speech, whether it heads a noun chunk)."""
    ends = are_nouns = heads = heads_kept = 0
    for caption, words in zip(captions, tagged, strict=True):
        last = {end for group in groups_of(caption) for _, end in group}
        ends += len(last)
        are_nouns += sum(end in last and tag in ("NOUN", "PROPN") for end, tag, _ in words)
        chunk_ends = {end for end, tag, is_head in words if is_head and tag in ("NOUN", "PROPN")}
        heads += len(chunk_ends)
        heads_kept += len(chunk_ends & last)
    return (
        f"{len(captions):,} captions; {are_nouns / ends:.1%} of {ends:,} last words are nouns; "
        f"{heads_kept / heads:.1%} of {heads:,} noun chunks are kept"
    )


def tag(captions):
    import spacy

    for document in spacy.load("en_core_web_sm", disable=["ner", "lemmatizer"]).pipe(captions):
        roots = {chunk.root.i for chunk in document.noun_chunks}
        yield [(token.idx + len(token), token.pos_, token.i in roots) for token in document]


def captions_of(data):
    from data_pipelines.dataset.opening import open_dataset
    from data_pipelines.sample import Sample, stored_entries

    samples = (entry for entry in stored_entries(open_dataset(data)) if isinstance(entry, Sample))
    return list(islice((caption for sample in samples for caption in sample.captions), CAPTIONS))


if __name__ == "__main__":
    for data in sys.argv[1:] or sys.exit(__doc__):
        captions = captions_of(data)
        print(f"RESULT {data}: {compare(captions, list(tag(captions)))}")
