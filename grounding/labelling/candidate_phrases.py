"""The noun phrases of an English caption that may name an object, by word lists, endings and word order."""

import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import groupby

from grounding.labelling import english
from grounding.labelling.english import singular
from grounding.prompts import Characters

_MAX_WORDS, _MAX_GROUPS, _MAX_CHARACTERS = 3, 32, 10_000
_WORD_OR_MARK = re.compile(r"\w+(?:['\u2019-]\w+)*|\S")
_CONTRACTION = re.compile(r"\w+n't|\w+'(?:re|ve|ll|d|m)|(?:it|he|she|that|there|here|what|who|let)'s")
_ADJECTIVE_ENDING = re.compile(r"\w{2,}(?:ful|less|ous|ive|[ai]ble|ish|ical|ional|esque)")
_ABSTRACT_ENDING = re.compile(r"\w{3,}(?:tion|(?<!televi)sion|ness|ment|ity|ism|[ae]nce(?<!appliance)(?<!ambulance))")
_LAST_LATIN_LETTER = "\u024f"
_LISTED_NOUNS = english.NOT_OBJECTS | english.VERB_OR_NOUN | english.MODIFIER_OR_NOUN | english.PEOPLE | english.ANIMALS
_BEFORE_A_NAME = frozenset({"in", "at", "from", "by", "near", "to", ","})


class _Tag(Enum):
    OTHER = auto()
    DETERMINER = auto()
    MODIFIER = auto()
    PARTICIPLE = auto()
    VERB = auto()
    NOUN = auto()


def candidate_groups(caption: str) -> list[list[Characters]]:
    """For each noun phrase whose head may be an object, the character spans of its endings, longest first.

    "A big red cup" gives "big red cup", "red cup" and "cup". The teacher chooses among them.
    In another language, a group is all the n-grams of a few words, as in OWLv2.
    """
    matches, words = _split(caption)
    if not _may_be_english(words):
        return _ngram_groups(matches, words)
    is_sentence_case = sum(match[0].islower() for match in matches) > sum(match[0].istitle() for match in matches)
    groups = []
    for first, head in _noun_phrases(words):
        is_capitalised = is_sentence_case and all(match[0].istitle() for match in matches[first : head + 1])
        is_proper_name = is_capitalised and first > 0 and words[first - 1] in _BEFORE_A_NAME
        is_sport = first > 0 and words[first - 1].startswith("play") and words[head] in english.SPORTS
        if not (is_proper_name or is_sport) and _names_object(words[first : head + 1]):
            starts = matches[max(first, head + 1 - _MAX_WORDS) : head + 1]
            groups.append([(start.start(), matches[head].end()) for start in starts])
    return groups[:_MAX_GROUPS]


def may_be_english(caption: str) -> bool:
    return _may_be_english(_split(caption)[1])


def _split(caption: str) -> tuple[list[re.Match[str]], list[str]]:
    matches = list(_WORD_OR_MARK.finditer(caption, 0, _MAX_CHARACTERS))
    return matches, [match[0].lower().replace("\u2019", "'") for match in matches]


def _may_be_english(words: Sequence[str]) -> bool:
    """False if it has no English function word, but a foreign article or script, or a run of four unlisted nouns."""
    # Shorter ones, such as "a", "in" and "on", are words of many languages.
    if any(len(word) > 2 and (word in english.FUNCTION_WORDS or word in english.DETERMINERS) for word in words):
        return True
    if not english.ARTICLES_OF_OTHER_LANGUAGES.isdisjoint(words):
        return False
    noun_runs = (run for tag, run in groupby(words, _usual_tag) if tag is _Tag.NOUN)
    has_unknown_run = any(sum(singular(word) not in _LISTED_NOUNS for word in run) > _MAX_WORDS for run in noun_runs)
    return not (has_unknown_run or any(word.isalpha() and min(word) > _LAST_LATIN_LETTER for word in words))


def _ngram_groups(matches: Sequence[re.Match[str]], words: Sequence[str]) -> list[list[Characters]]:
    def may_name(index: int) -> bool:
        word = words[index]
        return any(map(str.isalpha, word)) and word not in english.FUNCTION_WORDS and word not in english.DETERMINERS

    runs = [[matches[n] for n in run] for is_kept, run in groupby(range(len(words)), may_name) if is_kept]
    pieces = [run[first : first + 2 * _MAX_WORDS] for run in runs for first in range(0, len(run), 2 * _MAX_WORDS)]
    return [
        [(word.start(), last.end()) for index, word in enumerate(piece) for last in piece[index : index + _MAX_WORDS]]
        for piece in pieces[:_MAX_GROUPS]
    ]


def _names_object(phrase: Sequence[str]) -> bool:
    head = singular(phrase[-1])
    if " ".join([*phrase[-2:-1], head]) in english.OBJECT_COMPOUNDS:
        return True
    if head in english.PARTS:
        return len(phrase) > 1 and _usual_tag(phrase[-2]) is _Tag.NOUN and _names_object(phrase[:-1])
    if head in english.NOT_OBJECTS or phrase[-1] in english.NOT_OBJECTS:
        return False
    return head in english.NOUNS_WITH_OTHER_ENDINGS or not _ABSTRACT_ENDING.fullmatch(head)


def _noun_phrases(words: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The indices of each phrase's first word and of its head. A phrase is modifiers, then nouns."""
    tags = _tags(words)
    first = 0
    for index, (tag, following) in enumerate(zip(tags, [*tags[1:], _Tag.OTHER], strict=False)):
        if tag not in (_Tag.MODIFIER, _Tag.NOUN):
            first = index + 1
        elif tag is _Tag.NOUN and following is not _Tag.NOUN:
            yield first, index
            first = index + 1


def _tags(words: Sequence[str]) -> list[_Tag]:
    """Each word's part of speech in its context, from left to right."""
    usual = [*map(_usual_tag, words), _Tag.OTHER, _Tag.OTHER]
    padded = [*words, "", ""]
    tags = list[_Tag]()
    determiner = ""
    for index, word in enumerate(words):
        tag, after = usual[index], usual[index + 1]
        previous, before = (words[index - 1], tags[-1]) if index else ("", _Tag.OTHER)
        next_word = padded[index + 1]
        opens_phrase = before in (_Tag.DETERMINER, _Tag.MODIFIER)
        if f"{previous} {singular(word)}" in english.OBJECT_COMPOUNDS:
            tag = _Tag.NOUN
        elif tag is _Tag.PARTICIPLE:
            is_compound = word in english.MODIFIERS_IN_ING and not _is_animate(previous)
            is_modifier = opens_phrase or is_compound or (word.endswith("ed") and before is not _Tag.NOUN)
            tag = _Tag.MODIFIER if is_modifier else _Tag.VERB
            if before is _Tag.NOUN and after is _Tag.NOUN and determiner and word.endswith("ed"):
                tags[-1] = tag = _Tag.MODIFIER  # "a snow covered bench"
        elif tag is _Tag.VERB and opens_phrase and after is _Tag.NOUN:  # "a broken vase", "a race car"
            tag = _Tag.MODIFIER
        elif tag is _Tag.NOUN and word in english.MODIFIER_OR_NOUN:
            is_joined = next_word in ("and", ",", "&") and usual[index + 2] is _Tag.MODIFIER
            follows_colour = previous in ("and", "&") and index > 1 and tags[-2] is _Tag.MODIFIER
            is_predicate = previous in ("in", "is", "are", "painted")
            if before is not _Tag.NOUN and (after is _Tag.MODIFIER or is_joined or follows_colour or is_predicate):
                tag = _Tag.MODIFIER
        elif word == "can":
            tag = _Tag.VERB if next_word in english.VERBS or next_word in ("be", "not", "do", "have") else tag
        elif tag is _Tag.NOUN and not opens_phrase and _is_verb(word, previous, before, determiner, next_word):
            tag = _Tag.VERB
        if tag not in (_Tag.MODIFIER, _Tag.NOUN):
            determiner = word if tag is _Tag.DETERMINER else ""
        tags.append(tag)
    return tags


def _is_verb(word: str, previous: str, before: _Tag, determiner: str, next_word: str) -> bool:
    """Whether a word that could be a noun is a verb here."""
    stem = singular(word)
    is_listed = stem in english.VERB_OR_NOUN
    has_object = next_word in english.DETERMINERS or next_word in english.OBJECT_PRONOUNS
    if previous in ("he", "she", "it", "they", "we", "i", "you", "who", "which", "will"):
        return True
    if before is not _Tag.NOUN:
        if previous == "to":
            return stem == word and (is_listed or has_object)
        return has_object and (is_listed or previous in ("and", "that"))
    if has_object or (word.endswith("ing") and _is_animate(previous)):  # "a man rides a horse", "a girl painting"
        return is_listed or stem != word or singular(previous) != previous or word.endswith("ing")
    if stem != word:  # "a train heads north", but "train tracks"
        return determiner in english.SINGULAR_DETERMINERS or (is_listed and _is_animate(previous))
    is_after_plural = singular(previous) != previous and determiner not in english.SINGULAR_DETERMINERS
    return is_after_plural and (is_listed or _is_animate(previous))  # "two dogs watch", but "a sports car"


def _is_animate(word: str) -> bool:
    return singular(word) in english.PEOPLE or singular(word) in english.ANIMALS


@lru_cache(1 << 16)
def _usual_tag(word: str) -> _Tag:
    """By the word alone."""
    stem = singular(word)
    if word in english.DETERMINERS or word.isdigit():
        return _Tag.DETERMINER
    if word in english.FUNCTION_WORDS or _CONTRACTION.fullmatch(word) or not any(map(str.isalpha, word)):
        return _Tag.OTHER
    if word in english.ADJECTIVES or word.endswith("'s") or word[0].isdigit() or (len(word) == 1 and word.isascii()):
        return _Tag.MODIFIER
    if stem in english.NOUNS_WITH_OTHER_ENDINGS or stem in english.VERB_OR_NOUN:
        return _Tag.NOUN
    if "-" in word:  # "t-shirt", but "well-lit" and "close-up"
        return _Tag.NOUN if _usual_tag(word.rpartition("-")[2]) is _Tag.NOUN else _Tag.MODIFIER
    if stem in english.VERBS:
        return _Tag.VERB
    if stem in english.NOT_OBJECTS:
        return _Tag.NOUN
    if stem.endswith(("ing", "ed")):
        return _Tag.PARTICIPLE
    if word.endswith("ly"):
        return _Tag.OTHER
    return _Tag.MODIFIER if _ADJECTIVE_ENDING.fullmatch(word) else _Tag.NOUN
