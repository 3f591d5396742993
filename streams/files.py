"""Read event files, JSON Lines or CSV, plain or gzipped, into rows."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from monitor.compiled import Array
from monitor.rows import EventCounts
from streams.csv_events import CsvError, CsvEvents
from streams.events import Decoded, EventType, decode_clean_lines, decode_json
from streams.selection import Selection

_BYTES_PER_BATCH = 1 << 18  # so that a batch and its objects stay in the second-level cache
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


class UnusableFile(Exception):
    pass


class Reject(NamedTuple):
    file: str
    line: int
    reason: str
    record: str


class FileBatch(NamedTuple):
    rows: Array
    counts: EventCounts
    rejects: list[Reject]


def read_file(path: Path, selection: Selection, on_bytes_read: Callable[[int], None]) -> Iterator[FileBatch]:
    try:
        with path.open("rb", buffering=_BYTES_PER_BATCH) as stored:
            is_gzip = path.suffix.lower() == ".gz"
            content = io.BufferedReader(gzip.open(stored), _BYTES_PER_BATCH) if is_gzip else stored  # noqa: SIM115
            suffix = (path.with_suffix("") if is_gzip else path).suffix.lower()
            beginning = content.peek(1).removeprefix(codecs.BOM_UTF8).lstrip()  # type: ignore[attr-defined]
            if not beginning:
                return
            if b"\0" in beginning[:4] or beginning.startswith((b"PK\3\4", b"PAR1", b"\x1f\x8b")):
                raise UnusableFile(f"{path}: not UTF-8 text; save it as JSON Lines or CSV in UTF-8")
            if suffix in _JSON_SUFFIXES and beginning.startswith(b"["):
                raise UnusableFile(f"{path}: a JSON array, not JSON Lines; convert it with: jq -c '.[]'")
            is_json = suffix in _JSON_SUFFIXES or beginning.startswith(b"{")
            reported = 0
            batches = (_json_batches if is_json else _csv_batches)(content, str(path), selection.event_type)
            for decoded, read, rejects in batches:
                rows, _, excluded = selection.select(decoded)
                yield FileBatch(rows, EventCounts.of(read, (reject.reason for reject in rejects), excluded), rejects)
                if stored.seekable():
                    on_bytes_read(stored.tell() - reported)
                    reported = stored.tell()
    except (OSError, EOFError, zlib.error, CsvError) as error:
        raise UnusableFile(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _json_batches(content: IO[bytes], name: str, kind: EventType) -> Iterator[tuple[Decoded, int, list[Reject]]]:
    first_line = 1
    while text := content.read(_BYTES_PER_BATCH) + content.readline():
        line_ends = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
        if (decoded := decode_clean_lines(text, line_ends, kind)) and not decoded.rejects:
            yield decoded, len(decoded.events), []
            first_line += len(decoded.events)
            continue
        lines = (text.removeprefix(codecs.BOM_UTF8) if first_line == 1 else text).splitlines()
        decoded = decode_json(lines, kind)
        rejects = [
            Reject(name, first_line + at, reason, lines[at].decode(errors="backslashreplace").rstrip())
            for at, reason in decoded.rejects.items()
            if lines[at].strip()
        ]
        blank_lines = len(decoded.rejects) - len(rejects)
        yield decoded, len(lines) - blank_lines, rejects
        first_line += len(lines)


def _csv_batches(content: IO[bytes], name: str, kind: EventType) -> Iterator[tuple[Decoded, int, list[Reject]]]:
    text = io.TextIOWrapper(content, encoding="utf-8-sig", errors="surrogateescape", newline="")
    for decoded, numbers, lines in CsvEvents(text, kind):
        rejects = [
            Reject(name, numbers[at], reason, lines[at].encode(errors="backslashreplace").decode().rstrip())
            for at, reason in decoded.rejects.items()
        ]
        yield decoded, len(lines), rejects
