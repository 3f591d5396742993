"""What every part of a plan shares: strict keys, and problems that name their place."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Name = Annotated[str, Field(min_length=1, max_length=200)]
Place = tuple[str | int, ...]


class Contradictions(ValueError):
    """Problems between keys, each with its place below the model that raised it."""

    def __init__(self, problems: list[tuple[Place, str]]) -> None:
        super().__init__("; ".join(message for _, message in problems))
        self.problems = problems


def suggest(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.7):
        return f"did you mean {by_lower_case[close[0]]!r}?"
    return f"choose from: {', '.join(by_lower_case.values())}" if by_lower_case else "none is defined"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        return iter(())

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if problems := list(self.contradictions()):
            raise Contradictions(problems)
        return self
