"""Grounding DINO's prompts: lower case, with a full stop after each phrase. A token attends only within its phrase."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from data_pipelines.errors import InputError
from data_pipelines.streaming.batch import Tokens
from grounding.prompts import Characters, Prompt, PromptEncoder
from vlp.encoders.tokenizer import Tokenizer

_STOPS = ".?"


@dataclass(frozen=True)
class DelimitedPromptEncoder(PromptEncoder):
    """Tokenizes prompts in the form that Grounding DINO was trained on."""

    delimiters: tuple[int, ...]
    """The ids of the start and end tokens, the full stop and the question mark."""

    @staticmethod
    def of(tokenizer: Tokenizer) -> "DelimitedPromptEncoder":
        rows = [ids for ids, _ in tokenizer.with_offsets(list(_STOPS))]
        if any(len(ids) != 3 for ids in rows) or rows[0] == rows[1]:
            raise InputError("Grounding DINO needs a tokenizer like BERT's, with tokens for start, end, `.` and `?`.")
        (start, stop, end), (_, question_mark, _) = rows
        return DelimitedPromptEncoder(partial(_closed, tokenizer, stop), False, (start, end, stop, question_mark))

    def __call__(self, prompts: Sequence[Prompt]) -> tuple[Tokens, Tensor]:
        return super().__call__([_delimited(prompt) for prompt in prompts])


def phrase_attention(ids: Tensor, token_mask: Tensor, delimiters: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For (B, L) ids: a (B, L, L) bool of the tokens that each attends to, and each one's (B, L) place among those.

    A phrase includes the delimiter after it. The start token, the end token and each padding token stand alone.
    """
    is_delimiter = torch.stack([ids == delimiter for delimiter in delimiters]).any(0)
    is_first = pad(is_delimiter[:, :-1], (1, 0)) | (ids == delimiters[1]) | ~token_mask
    phrase = is_first.long().cumsum(1)
    attention_mask = phrase[:, :, None] == phrase[:, None]
    return attention_mask, attention_mask.long().tril(-1).sum(2)


def _delimited(prompt: Prompt) -> Prompt:
    """A stop inside a phrase, as in "St. Bernard", would split it, so it becomes a space. No character moves."""
    # The dotted capital I is the one letter whose lower case is longer.
    characters = list(prompt.text.replace("\u0130", "I").lower())
    # `Prompt.joined` adds no full stop after a phrase that ends in one.
    phrases = [(start, end - 1 if prompt.text[start:end].endswith(".") else end) for start, end in prompt.phrases]
    for start, end in phrases:
        characters[start:end] = [" " if character in _STOPS else character for character in characters[start:end]]
    text = "".join(characters)
    return Prompt(text if text.rstrip().endswith(".") else f"{text} .", phrases)


def _closed(tokenizer: Tokenizer, stop: int, texts: Sequence[str]) -> list[tuple[list[int], list[Characters]]]:
    """A text that the token limit cuts gives up one more token, for its final full stop."""
    encoded = tokenizer.with_offsets(texts)
    for ids, offsets in encoded:
        if ids[-2] != stop:
            ids[-2], offsets[-2] = stop, (0, 0)
    return encoded
