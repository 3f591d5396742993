"""The judge's request for a census of the stages that it suspects of a mismatch, and the shards' answers."""

import msgspec

from monitor.census import Count, Diagnosis, diagnose, take_census
from monitor.fold import Fold
from monitor.layout import Layout
from streams.installation import Installation

_LIFETIME = 10  # seconds


class Question(msgspec.Struct, frozen=True):
    layout: str
    stages: list[int]
    until: int


class _Answer(msgspec.Struct):
    question: Question
    counts: dict[int, list[Count]]


def answer(fold: Fold, question: Question) -> bytes:
    return msgspec.msgpack.encode(_Answer(question, take_census(fold, question.stages, question.until)))


class Inquiry:
    def __init__(self, site: Installation, layout: Layout) -> None:
        self._site, self._layout, self._key = site, layout, site.key("inquiry")
        self._asked: Question | None = None

    async def open_question(self) -> Question | None:
        stored = await self._site.redis.get(self._key)
        question = msgspec.json.decode(stored, type=Question) if stored else None
        return question if question and question.layout == self._layout.fingerprint else None

    async def pursue(self, stages: list[int], until: int) -> dict[int, Diagnosis | None]:
        """Diagnoses from the answers to the last question, once every shard has given one. Then ask again."""
        diagnoses = {}
        if asked := self._asked:
            keys = [self._site.key("shard", number) for number in range(self._site.shards)]
            stored = [await self._site.redis.hget(key, "census") for key in keys]
            answers = [msgspec.msgpack.decode(each, type=_Answer) for each in stored if each]
            if sum(each.question == asked for each in answers) == len(keys):
                for stage in asked.stages:
                    shape, counts = self._layout.stages[stage].shape, (c for a in answers for c in a.counts[stage])
                    diagnoses[stage] = diagnose(counts, shape.arms, shape.split, asked.until)
            elif stages and await self.open_question() == asked:
                return {}
        self._asked = Question(self._layout.fingerprint, stages, until) if stages else None
        if self._asked:
            await self._site.redis.set(self._key, msgspec.json.encode(self._asked), ex=_LIFETIME)
        return diagnoses
