"""Samples to the rows that each objective of a fused model trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from data_pipelines.answers import AnswerList
from data_pipelines.augment import Augment
from data_pipelines.batch import image_identity, random_caption
from data_pipelines.errors import UnusableSample
from data_pipelines.images import as_viewed, open_image
from data_pipelines.masking import Text, chosen_places, some_of, spoiled
from data_pipelines.pictures import Picture, PictureMaker, Pictures, RegionMaker
from data_pipelines.rows import Exercise, Row, RowBatch
from data_pipelines.sample import BadSample, Query, Sample
from vlp.encoders.tokenizer import HubTokenizer, Specials
from vlp.methods.fused_settings import OBJECTIVES, FusedLoss, field_of

_NEED_RIVALS = {"matching", "ranking", "tag_pollution"}


class Lesson(NamedTuple):
    """What one sample gives to a step."""

    key: str
    pictures: list[Picture]
    image_identity: int
    true_captions: Sequence[str]
    caption: str
    query: Query | None
    seed: int


class Tokenized(NamedTuple):
    lesson: Lesson
    caption: Text
    query: Text
    tags: list[Text]
    """For each picture."""


def tag_texts(tokenizer: HubTokenizer, tags: Sequence[str]) -> list[Text]:
    """Without the start token. A picture with no tags has no tokens at all."""
    distinct = list(filter(None, set(tags)))
    texts = dict(zip(distinct, tokenizer.with_words(distinct), strict=True))
    return [
        Text(texts[own].ids[1:], [[n - 1 for n in word] for word in texts[own].words]) if own else Text([], [])
        for own in tags
    ]


@dataclass(frozen=True)
class ExerciseBatcher:
    maker: PictureMaker
    augment: Augment
    tokenizer: HubTokenizer
    specials: Specials
    loss: FusedLoss
    answers: AnswerList
    has_decoder: bool

    @property
    def rivals(self) -> int:
        return self.loss.rivals if _NEED_RIVALS & set(self.loss.objectives) else 0

    def prepare(self, sample: Sample, random: Random, with_pixels: bool = True) -> Lesson:
        own = Random(random.getrandbits(62))  # One draw, so that a glance leaves the stream's generator as this does.
        wanted = dict.fromkeys(map(field_of, self.loss.objectives))
        if not (fields := [field for field in wanted if sample.has(field)]):
            raise UnusableSample(f"no {' or '.join(wanted)}")
        caption = random_caption(sample, own) if "captions" in fields else ""
        query = own.choice(sample.queries) if fields != ["captions"] else None
        seed, pictures = own.getrandbits(62), []
        for one in (sample, sample.second) if query and sample.second else (sample,):
            if with_pixels or isinstance(self.maker, RegionMaker):
                pictures.append(self.maker.for_training(one, self.augment, own))
            else:
                as_viewed(open_image(one.image), scale=1 / 8)
        return Lesson(sample.key, pictures, image_identity(sample), sample.captions, caption, query, seed)

    def glance(self, sample: Sample, random: Random) -> Lesson:
        return self.prepare(sample, random, with_pixels=False)

    def collate(
        self, examples: Sequence[Lesson], replaced: list[BadSample], following: Sequence[Lesson] = ()
    ) -> RowBatch:
        exercises = {OBJECTIVES[name][1]: Exercise([], []) for name in self.loss.objectives}
        pictures = [picture for lesson in examples for picture in lesson.pictures]
        batch = RowBatch([lesson.key for lesson in examples], Pictures.pack(pictures), exercises, {}, replaced)
        tokenized, picture = self._tokenized([*examples, *following]), 0
        for place, own in enumerate(tokenized[: len(examples)]):
            rivals = [
                other
                for other in tokenized[place + 1 :][: len(following)]
                if other.lesson.caption and other.lesson.image_identity != own.lesson.image_identity
            ]
            setter = _Setter(self, batch, own, picture, rivals, Random(own.lesson.seed))
            for name, exercise in exercises.items():
                if setter.has(field_of(name)):
                    getattr(setter, name)(exercise)
            picture += len(own.lesson.pictures)
        return batch

    def _tokenized(self, lessons: Sequence[Lesson]) -> list[Tokenized]:
        asked = [text for one in lessons for text in (one.caption, one.query.text if one.query else "")]
        texts = dict(zip(distinct := list(set(asked)), self.tokenizer.with_words(distinct), strict=True))
        tags = iter(tag_texts(self.tokenizer, [picture.tags for one in lessons for picture in one.pictures]))
        return [
            Tokenized(one, texts[caption], texts[query], [next(tags) for _ in one.pictures])
            for one, caption, query in zip(lessons, asked[::2], asked[1::2], strict=True)
        ]


@dataclass(frozen=True)
class _Setter:
    """Adds one sample to a batch. It has a method for each exercise."""

    batcher: ExerciseBatcher
    batch: RowBatch
    own: Tokenized
    picture: int
    rivals: list[Tokenized]
    random: Random

    def has(self, field: str) -> bool:
        lesson = self.own.lesson
        if field == "captions":
            return bool(lesson.caption)
        return lesson.query is not None and (field == "statements") == (len(lesson.pictures) == 2)

    def masked_words(self, exercise: Exercise) -> None:
        tags = self.own.tags[0]
        self._mask(exercise, [[n - len(tags.ids) for n in word] for word in tags.words] + self.own.caption.words, False)

    def captions(self, exercise: Exercise) -> None:
        ids = self.own.caption.ids
        if self.batcher.has_decoder:
            given = 1 + int(self.random.random() * self.batcher.loss.prefix_share * (len(ids) - 2))
            exercise.rows.append(self._row(ids[:given])._replace(read=None))
            exercise.truths.append(ids[given:])
        else:  # The end token too, or the model would never learn to stop.
            self._mask(exercise, [*self.own.caption.words, [len(ids) - 1]], left_to_right=True)

    def matching(self, exercise: Exercise) -> None:
        if self.random.random() >= self.batcher.loss.matching_share:
            return
        false_rows = self._false_rows() if self.random.random() < 0.5 else []
        if false_rows and self.batcher.loss.negatives == "hard":
            self.batch.rivals[len(exercise.rows)] = false_rows
        row = self.random.choice(false_rows) if false_rows else self._row(self.own.caption.ids)
        exercise.rows.append(row._replace(read=None) if self.batcher.loss.transport else row)
        exercise.truths.append(not false_rows)

    def ranking(self, exercise: Exercise) -> None:
        rows = [self._row(self.own.caption.ids), *self._false_rows()]
        exercise.rows.extend(rows)
        exercise.truths.append(len(rows))

    def tag_pollution(self, exercise: Exercise) -> None:
        row = self._row(self.own.caption.ids)
        others = [other.tags[0].ids for other in self.rivals if other.tags[0].ids != row.tags]
        polluted = bool(others) and self.random.random() < 0.5
        exercise.rows.append(row._replace(tags=self.random.choice(others)) if polluted else row)
        exercise.truths.append(not polluted)

    def masked_picture(self, exercise: Exercise) -> None:
        lengths = self.batch.pictures.lengths
        hidden = some_of(lengths[self.picture], self.batcher.loss.picture_share, self.random)
        first = sum(lengths[: self.picture])
        exercise.rows.append(self._row(self.own.caption.ids)._replace(read=(), hidden=hidden))
        exercise.truths.extend(first + place for place in hidden)

    def answer(self, exercise: Exercise) -> None:
        assert self.own.lesson.query
        exercise.rows.append(self._row(self.own.query.ids))
        exercise.truths.append(self.batcher.answers.marks(self.own.lesson.query.answers))

    def pair(self, exercise: Exercise) -> None:
        assert self.own.lesson.query
        for side, tags in enumerate(self.own.tags):
            exercise.rows.append(Row(self.picture + side, self.own.query.ids, tags.ids, second=bool(side)))
        exercise.truths.append(self.own.lesson.query.answers[0] == "true")

    def _row(self, words: Sequence[int]) -> Row:
        return Row(self.picture, words, self.own.tags[0].ids)

    def _false_rows(self) -> list[Row]:
        true_ids, true_captions = self.own.caption.ids, self.own.lesson.true_captions
        false = (o.caption.ids for o in self.rivals if o.lesson.caption not in true_captions)
        return [self._row(ids) for ids in false if ids != true_ids]

    def _mask(self, exercise: Exercise, words: list[list[int]], left_to_right: bool) -> None:
        """A place below 0 is among the tags."""
        loss, tags = self.batcher.loss, self.own.tags[0].ids
        places = chosen_places(words, loss.word_share, loss.whole_words, self.random)
        tokens = [*tags, *self.own.caption.ids]
        for place in (len(tags) + place for place in places):
            exercise.truths.append(tokens[place])
            tokens[place] = spoiled(
                tokens[place], self.batcher.specials.mask, self.batcher.tokenizer.vocabulary, self.random
            )
        exercise.rows.append(
            Row(self.picture, tokens[len(tags) :], tokens[: len(tags)], places, left_to_right=left_to_right)
        )
