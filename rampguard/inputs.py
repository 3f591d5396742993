"""What the commands share about bad input."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from monitor.plan import Plan

MAX_PLAN_BYTES = 16 << 20


class UsageError(Exception):
    """An unusable plan, file or setting: exit code 2."""


def load_plan(path: Path) -> "Plan":
    return parse_source(read_source(path), path)


def read_source(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_PLAN_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    if len(source) > MAX_PLAN_BYTES:
        raise UsageError(f"{path}: a plan is at most {MAX_PLAN_BYTES >> 20} MiB; is this an event file?")
    return source


def parse_source(source: bytes, path: Path, added: Mapping[str, str] | None = None) -> "Plan":
    from monitor.plan_file import PlanError, parse_plan

    try:
        return parse_plan(source, str(path), added)
    except PlanError as error:
        raise UsageError(str(error)) from None
