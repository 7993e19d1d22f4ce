"""BLEU and CIDEr-D of a model's captions, from COCO's own evaluation code."""

import re
import statistics
from collections.abc import Sequence

import torch

from data_pipelines.extras import require_extra
from data_pipelines.sample import Collection
from vlp.evaluation.examining import Examiner
from vlp.evaluation.intervals import Estimate, around, mean
from vlp.evaluation.result import MISTAKES_SHOWN, Mistake, Result
from vlp.evaluation.retrieval import captions_of

_FOLDS = 10
# The Penn Treebank's rules as far as captions need them. COCO's code runs Stanford's tokenizer, in Java.
_WORD = re.compile(r"\w+(?=n't\b)|n't\b|(?<=\w)'(?:s|re|ve|ll|d|m)\b|\d+(?:[.,:]\d+)+|\w+(?:[-/]\w+)*|[&$%#@]")


def require_library() -> None:
    require_extra("captions", "Scoring captions")


def evaluate(examiner: Examiner, collection: Collection, beams: int, caption_on_each_line: bool) -> Result:
    seen, written, counts = examiner.judged(
        collection, "captions", lambda _, some: examiner.reader.caption(some, beams)
    )
    references = [captions_of(one.sample, caption_on_each_line) for one in seen]
    estimates, ciders = score(written, references)
    worst = ciders.argsort(stable=True)[:MISTAKES_SHOWN].tolist()
    mistakes = [Mistake(seen[n].place, f"Wrote: {written[n]}\nTrue: {references[n][0]}") for n in worst]
    return Result(estimates, {**counts, "captions": sum(map(len, references)), "beams": beams}, mistakes)


def score(written: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[dict[str, Estimate], torch.Tensor]:
    """Also gives each caption's own CIDEr. BLEU is of the whole set, so its error comes from that of ten parts."""
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider

    ours, theirs = [[_tokenized(text)] for text in written], [list(map(_tokenized, own)) for own in references]

    def bleu(part: slice) -> list[float]:
        return Bleu(4).compute_score(dict(enumerate(theirs[part])), dict(enumerate(ours[part])), verbose=0)[0]

    whole, parts = bleu(slice(None)), [bleu(slice(n, None, _FOLDS)) for n in range(min(_FOLDS, len(ours)))]
    errors = [statistics.pstdev(values) / max(1, len(parts) - 1) ** 0.5 for values in zip(*parts, strict=True)]
    ciders = torch.tensor(Cider().compute_score(dict(enumerate(theirs)), dict(enumerate(ours)))[1])
    estimates = {f"bleu{n}": around(whole[n - 1], errors[n - 1]) for n in (1, 4)}
    return {**estimates, "cider": mean(ciders)}, ciders


def _tokenized(text: str) -> str:
    return " ".join(_WORD.findall(text.lower()))
