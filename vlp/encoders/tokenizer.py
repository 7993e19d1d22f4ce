"""Text to token ids, with the model's own cleaning, truncation and padding."""

import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import ftfy
import tokenizers

from data_pipelines.errors import InputError
from data_pipelines.files import atomic, cache_folder
from vlp.encoders.settings import TokenizerSettings

# Loader workers are forked, and parallel enough.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

_CLIP_FILE = "clip-bpe.json"
_CLIP_WORD = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_MAX_CHARACTERS = 20_000  # Far past any model's context; spares cleaning a whole book to keep 77 tokens.


class Tokenizer(Protocol):
    vocabulary: int

    def __call__(self, texts: Sequence[str]) -> list[list[int]]: ...

    def save(self, folder: Path) -> None: ...


def open_tokenizer(settings: TokenizerSettings, saved: Path | None = None) -> Tokenizer:
    """`saved` is the folder of a model's own copy, which is used in place of the named one."""
    if settings.name == "clip":
        return ClipTokenizer(settings, saved / _CLIP_FILE if saved else _clip_bpe_file())
    return HubTokenizer(settings, str(saved or settings.name))


class ClipTokenizer:
    """open_clip's ids, from the `tokenizers` library: faster, and without a cache that grows with the data."""

    def __init__(self, settings: TokenizerSettings, file: Path) -> None:
        try:
            self._bpe = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{file} is missing or damaged: {error}") from error
        self._settings = settings
        self._start, self._end = map(self._bpe.get_vocab().__getitem__, ("<start_of_text>", "<end_of_text>"))
        self.vocabulary = self._bpe.get_vocab_size()

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        length = self._settings.length
        encoded = self._bpe.encode_batch_fast([_clean(text[:_MAX_CHARACTERS]) for text in texts])
        rows = [[self._start, *text.ids[: length - 2], self._end] for text in encoded]
        return [row + [0] * (length - len(row)) for row in rows] if self._settings.pad else rows

    def save(self, folder: Path) -> None:
        folder.mkdir()
        (folder / _CLIP_FILE).write_text(self._bpe.to_str(), encoding="utf-8")


class HubTokenizer:
    def __init__(self, settings: TokenizerSettings, name: str) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the tokenizer {name}: {str(error).splitlines()[0]}") from error
        self._settings = settings
        self.vocabulary = len(self._tokenizer)

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        encodable = [text[:_MAX_CHARACTERS].encode(errors="replace").decode() for text in texts]
        padding = "max_length" if self._settings.pad else False
        rows = self._tokenizer(encodable, padding=padding, truncation=True, max_length=self._settings.length)
        return [row or [0] for row in rows["input_ids"]]  # Without special tokens, a text can have none to pool.

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)


def _clean(text: str) -> str:
    if not (text.isascii() and text.isprintable()) or "&" in text:  # Otherwise there is nothing to mend.
        text = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(text.split()).lower()


def _clip_bpe_file() -> Path:
    """Converted once and cached, because importing open_clip takes seconds."""
    path = cache_folder("tokenizers") / _CLIP_FILE
    if not path.exists():
        from open_clip import SimpleTokenizer

        source, split = SimpleTokenizer(), tokenizers.pre_tokenizers
        bpe = tokenizers.Tokenizer(
            tokenizers.models.BPE(source.encoder, list(source.bpe_ranks), end_of_word_suffix="</w>")
        )
        bpe.pre_tokenizer = split.Sequence(
            [
                split.Split(tokenizers.Regex(_CLIP_WORD), "removed", invert=True),
                split.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        with atomic(path) as scratch:
            scratch.write_text(bpe.to_str(), encoding="utf-8")
    return path
