"""`rampguard replay`: judge recorded events in event time."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from monitor.history import History
from monitor.layout import Layout
from monitor.quantities import iso, micros
from monitor.rows import EventCounts
from rampguard.inputs import UsageError, load_plan
from rampguard.progress import progress_bar
from rampguard.recording import OutOfOrder, Recording
from rampguard.terminal import plain
from streams.files import FileBatch, Reject, UnusableFile, read_file
from streams.selection import Selection

_YEAR_2000, _YEAR_2201 = (micros(datetime(year, 1, 1, tzinfo=UTC)) for year in (2000, 2201))
_REJECTS_SHOWN = 5


@dataclass
class _Notes:
    """What reading the files found beside their rows."""

    events: EventCounts = field(default_factory=EventCounts)
    samples: dict[str, Reject] = field(default_factory=dict)  # the first of each reason
    odd_times: int = 0
    odd_time: int = 0


def run(arguments: Namespace) -> int:
    layout, files = Layout(load_plan(arguments.plan)), arguments.files
    _check_paths(files, arguments.rejects, arguments.plan)
    try:
        # One file is often sorted, and can be read again if it turns out not to be.
        history, selection, notes = _replay(layout, arguments, len(files) == 1 and files[0].is_file())
    except OutOfOrder:
        history, selection, notes = _replay(layout, arguments, may_start_early=False)

    status = history.status(notes.events)
    if arguments.json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(status)) + b"\n")
    else:
        from rich.console import Console

        from rampguard.summary import print_summary

        print_summary(Console(highlight=False), layout.plan, status)
    for line in (*_describe_rejects(notes), *_doubt_times(notes)):
        print(line, file=sys.stderr)
    for name in selection.absent_properties():
        print(f"Note: the plan uses the property {name!r}, and no event that it applies to has it.", file=sys.stderr)
    return 0


def _replay(layout: Layout, arguments: Namespace, may_start_early: bool) -> tuple[History, Selection, _Notes]:
    history, notes = History(layout), _Notes()
    selection, recording = Selection(layout, history.fold.segments), Recording(history, may_start_early)
    size = sum(path.stat().st_size for path in arguments.files)
    with progress_bar("Reading", size) as advance, _rejects_file(arguments.rejects) as set_aside:
        for batch in _batches(arguments.files, selection, advance):
            recording.add(batch.rows)
            _take_notes(notes, batch)
            for reject in batch.rejects:
                set_aside(reject)
    if notes.events.read == sum(notes.events.rejected.values()):
        problem = "no usable event" if notes.events.read else "no events"
        names = ", ".join(map(str, arguments.files))
        raise UsageError("\n".join([f"{names}: {problem}", *_describe_rejects(notes)]))
    steps = recording.finish()
    with progress_bar("Judging", len(steps)) as advance:
        for step in steps:
            history.add(*step)
            advance(1)
        history.finish()
    return history, selection, notes


def _check_paths(files: list[Path], rejects: Path | None, plan: Path) -> None:
    for index, path in enumerate(files):
        if not path.exists():
            raise UsageError(f"{path}: no such file")
        if any(map(path.samefile, files[:index])):
            raise UsageError(f"{path}: given twice, which would count its events twice")
    if rejects and rejects.exists() and any(map(rejects.samefile, [plan, *files])):
        raise UsageError(f"{rejects}: --rejects would overwrite an input; choose another name")


@contextmanager
def _rejects_file(path: Path | None) -> Iterator[Callable[[Reject], object]]:
    if path is None:
        yield lambda _: None
        return
    try:
        with path.open("w", encoding="utf-8") as file:
            yield lambda reject: print(json.dumps(reject._asdict()), file=file)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None


def _batches(files: list[Path], selection: Selection, on_bytes_read: Callable[[int], None]) -> Iterator[FileBatch]:
    try:
        for path in files:
            yield from read_file(path, selection, on_bytes_read)
    except UnusableFile as error:
        raise UsageError(plain(str(error))) from None


def _take_notes(notes: _Notes, batch: FileBatch) -> None:
    notes.events += batch.counts
    for reject in batch.rejects:
        notes.samples.setdefault(reject.reason, reject)
    # A date written as a number is a valid epoch time, in 1970.
    times = batch.rows["ts"]
    if len(odd := times[(times < _YEAR_2000) | (times >= _YEAR_2201)]):
        notes.odd_time = notes.odd_time if notes.odd_times else int(odd[0])
        notes.odd_times += len(odd)


def _describe_rejects(notes: _Notes) -> Iterator[str]:
    rejected = notes.events.rejected
    for reason in sorted(notes.samples, key=lambda reason: -rejected[reason])[:_REJECTS_SHOWN]:
        file, line, _, record = notes.samples[reason]
        hint = f" ({_HINTS[reason]})" if reason in _HINTS else ""
        first = f"{file}:{line}: {plain(record[:160])}"
        yield f"{rejected[reason]:,} rejected as {reason}{hint}, the first at {first}"


def _doubt_times(notes: _Notes) -> Iterator[str]:
    if count := notes.odd_times:
        example = iso(notes.odd_time)
        yield (
            f"Note: the time of {count:,} events is outside the years 2000 to 2200, such as {example}. A number in "
            "`ts` counts from 1970, so write dates like 20270104 or a spreadsheet's 46391 as 2027-01-04T10:00:00Z."
        )


_HINTS = {
    "invalid_json": "each line must be one whole JSON object",
    "invalid_ts": "write ISO 8601, like 2027-01-04T10:00:00Z, or an epoch number",
    "invalid_value": "write a plain finite number of at most 1e15",
    "invalid_csv_row": "a stray quote, or more cells than the header has",
    "not_utf8": "save the file as UTF-8",
}
