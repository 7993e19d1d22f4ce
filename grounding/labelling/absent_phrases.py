"""Negatives for captioned images: phrases of other captions that are probably not in the image, as in OWLv2."""

import re
from collections.abc import Iterable, Sequence
from random import Random

from data_pipelines.hashing import stable_hash
from data_pipelines.sample import Sample
from grounding.labelling.candidate_phrases import candidate_groups, may_be_english
from grounding.labelling.english import PEOPLE, singular

ABSENT_BELOW = 0.5
"""A phrase is absent if its best score is under this fraction of the threshold."""

_ASKED = 16
_DRAWS = 8 * _ASKED
_WORD = re.compile(r"\w+")


class PhrasePool:
    """The noun phrases of some captions. A phrase is drawn as often as they use it, like the phrases with boxes."""

    def __init__(self, captions: Iterable[str]) -> None:
        captions = filter(may_be_english, captions)  # Only there do we know which word is the noun.
        self._groups = [
            [text[start:end].lower() for start, end in group] for text in captions for group in candidate_groups(text)
        ]

    def unmentioned(self, sample: Sample) -> list[str]:
        """Some phrases that the sample's captions do not mention. They depend on the pool and the sample alone."""
        if not all(map(may_be_english, sample.captions)):  # They may mention a phrase in their own words.
            return []
        random = Random(stable_hash(sample.key, *sample.captions))
        mentioned = _stems(sample.captions)
        if mentioned & PEOPLE:  # "A skier" may well be "a man".
            mentioned |= PEOPLE
        phrases = list[str]()
        for group in random.choices(self._groups, k=_DRAWS) if self._groups else ():
            head = _stems(group[-1:])
            if not head & mentioned and len(phrases) < _ASKED:
                mentioned |= head
                phrases.append(random.choice(group))
        return phrases


def _stems(texts: Sequence[str]) -> set[str]:
    return {singular(word) for text in texts for word in _WORD.findall(text.lower())}
