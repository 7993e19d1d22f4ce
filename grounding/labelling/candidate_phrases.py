"""The n-grams of a caption that may name an object. No parser: the teacher chooses among them, as in OWLv2."""

import re
from itertools import groupby

from grounding.prompts import Characters

_MAX_WORDS, _MAX_GROUPS = 3, 32
_WORD_OR_MARK = re.compile(r"\w+(?:['\u2019-]\w+)*|\S")
_NOT_NAMES = re.compile(
    "an?|the|this|that|these|those|some|any|each|every|all|both|no|not|other|another|several|many|few|lots?|very"
    "|one|two|three|four|five|six|seven|eight|nine|ten|couple|group|bunch|pair"
    "|i|you|he|she|it|we|they|him|her|us|them|my|your|his|its|it's|our|their|there|here|who|which|what|where|when"
    "|and|or|but|as|while|is|are|was|were|be|been|being|has|have|had|do|does|can't|will"
    "|of|in|on|at|to|for|from|by|with|without|into|onto|over|under|underneath|above|below|beneath|behind|beside"
    "|between|near|next|around|across|along|against|through|towards?|inside|outside|up|down|off|out|during|about"
    "|left|right|bottom|front|top|side|middle|photo|photograph|picture|image|view|background|close|stock"
    "|(?:sit|stand|hold|look|walk|play|wear|eat|carry|fly|lay)(?:s|t?ing)|rid(?:es|ing)|lying|parked|filled|covered",
    re.IGNORECASE,
)


def candidate_groups(caption: str) -> list[list[Characters]]:
    """For each run of words between English function words, the character spans of its n-grams."""
    runs = (list(run) for named, run in groupby(_WORD_OR_MARK.finditer(caption), _may_name) if named)
    pieces = [run[first : first + 2 * _MAX_WORDS] for run in runs for first in range(0, len(run), 2 * _MAX_WORDS)]
    return [
        [(word.start(), last.end()) for index, word in enumerate(words) for last in words[index : index + _MAX_WORDS]]
        for words in pieces[:_MAX_GROUPS]
    ]


def _may_name(word: re.Match[str]) -> bool:
    return any(map(str.isalpha, word[0])) and not _NOT_NAMES.fullmatch(word[0])
