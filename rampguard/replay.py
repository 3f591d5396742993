"""`rampguard replay`: judge recorded events in event time."""

import json
import sys
from argparse import Namespace
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from rich.console import Console
from rich.progress import Progress

from monitor.compiled import Array, next_capacity
from monitor.history import History, in_steps, in_time_order, trusted_end
from monitor.layout import Layout
from monitor.quantities import iso, micros
from monitor.rows import ROW, EventCounts
from rampguard.inputs import UsageError, load_plan
from rampguard.summary import plain, print_summary
from streams.files import Reject, UnusableFile, read_file
from streams.selection import Selection

_ROWS_PER_STEP = 65_536
_REJECTS_SHOWN = 5


def run(arguments: Namespace) -> int:
    layout = Layout(load_plan(arguments.plan))
    _check_paths(arguments.files, arguments.rejects, arguments.plan)
    errors, history = Console(stderr=True), History(layout)
    selection = Selection(layout, history.fold.segments)
    samples: dict[str, Reject] = {}
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        reading = progress.add_task("Reading", total=sum(path.stat().st_size for path in arguments.files))
        with _rejects_file(arguments.rejects) as set_aside:
            rows, events = _read(selection, arguments.files, partial(progress.advance, reading), set_aside, samples)
        if events.read == sum(events.rejected.values()):
            problem = "no usable event" if events.read else "no events"
            names = ", ".join(map(str, arguments.files))
            raise UsageError("\n".join([f"{names}: {problem}", *_describe_rejects(events, samples)]))

        rows = in_time_order(rows)
        clock_limit = trusted_end(layout, rows)
        for step in progress.track(list(in_steps(rows, _ROWS_PER_STEP)), description="Judging"):
            history.add(step, clock_limit)
        history.finish()

    status = history.status(events)
    if arguments.json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(status)) + b"\n")
    else:
        print_summary(Console(highlight=False), layout.plan, status)
    for line in (*_describe_rejects(events, samples), *_doubt_times(rows["ts"])):
        print(line, file=sys.stderr)
    for name in selection.absent_properties():
        print(f"Note: the plan uses the property {name!r}, and no event that it applies to has it.", file=sys.stderr)
    return 0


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


def _read(
    selection: Selection,
    files: list[Path],
    on_bytes_read: Callable[[int], None],
    set_aside: Callable[[Reject], object],
    samples: dict[str, Reject],
) -> tuple[Array, EventCounts]:
    """The rows that the plan wants. `samples` gets the first reject of each reason."""
    rows, count, events = np.empty(_ROWS_PER_STEP, ROW), 0, EventCounts()
    try:
        for path in files:
            for batch in read_file(path, selection, on_bytes_read):
                rows, count = _append(rows, count, batch.rows)
                events += batch.counts
                for reject in batch.rejects:
                    samples.setdefault(reject.reason, reject)
                    set_aside(reject)
    except UnusableFile as error:
        raise UsageError(plain(str(error))) from None
    return rows[:count], events


def _append(rows: Array, count: int, more: Array) -> tuple[Array, int]:
    end = count + len(more)
    if end > len(rows):
        rows, _ = _append(np.empty(next_capacity(end, ROW.itemsize), ROW), 0, rows[:count])
    rows[count:end].view(np.int64)[:] = more.view(np.int64)
    return rows, end


def _describe_rejects(events: EventCounts, samples: dict[str, Reject]) -> Iterator[str]:
    for reason in sorted(samples, key=lambda reason: -events.rejected[reason])[:_REJECTS_SHOWN]:
        file, line, _, record = samples[reason]
        hint = f" ({_HINTS[reason]})" if reason in _HINTS else ""
        first = f"{file}:{line}: {plain(record[:160])}"
        yield f"{events.rejected[reason]:,} rejected as {reason}{hint}, the first at {first}"


def _doubt_times(times: Array) -> Iterator[str]:
    """Of sorted times. A date written as a number is a valid epoch time, in 1970."""
    first, end = (bisect_left(times, micros(datetime(year, 1, 1, tzinfo=UTC))) for year in (2000, 2201))
    if count := first + len(times) - end:
        example = iso(int(times[0 if first else -1]))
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
