"""Read events from CSV as spreadsheets and exports write it."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple, TextIO

import msgspec

from streams.columns import Event, Fault
from streams.events import UNDECODABLE, Decoded, EventType, Malformed, decode, to_rows

REQUIRED = ("event", "unit", "ts")
_FIELDS = Event.__struct_fields__
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_LINES_PER_BATCH = 600  # so that a batch stays in the second-level cache
_LINES_PER_ROW = 200  # for quoted cells with line breaks
# Taken as text, these would make one unit of every anonymous row and duplicates of every row with no id.
_NULLS = dict.fromkeys(["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N", "-"])
_DECIMAL_COMMA = re.compile(r"[+-]?(\d{1,3}(\.\d{3})+|\d*),\d+([eE][+-]?\d+)?")
_GROUPED_BY_COMMA = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_GROUPED_BY_POINT = re.compile(r"^[+-]?[1-9]\d{0,2}\.\d{3}$", re.MULTILINE)
_ROUNDED_ID = re.compile(r"^\d[.,]\d+E\+\d\d$", re.MULTILINE)
_GROUPING_SPACE = re.compile(r"(?<=\d)[ \xa0\u202f](?=\d{3}(?!\d))")


class CsvError(Exception):
    pass


class CsvBatch(NamedTuple):
    decoded: Decoded
    line_numbers: Sequence[int]
    lines: Sequence[str]  # the first line of each row


class CsvEvents:
    def __init__(self, text: TextIO, kind: EventType) -> None:
        self._text, self._kind = text, kind
        self._names = [*_FIELDS, *kind.extras]
        self._cells: Any = msgspec.defstruct("Cells", kind.struct.__struct_fields__, gc=False)
        self._convert = partial(msgspec.convert, strict=False, from_attributes=True)
        self._batch_type: Any = list[kind.struct]  # type: ignore[name-defined]
        self._next_line, self._delimiter, self._header = _find_header(text)
        self._decimal_comma: str | None = None
        self._ambiguous_point: str | None = None

    def __iter__(self) -> Iterator[CsvBatch]:
        lines: list[str] = []
        while lines := lines + list(islice(self._text, _LINES_PER_BATCH)):
            rows, starts, used = self._split(lines, may_continue=len(lines) >= _LINES_PER_BATCH)
            if len(starts) == len(lines):
                numbers: Sequence[int] = range(self._next_line, self._next_line + used)
                first_lines = lines
            else:
                numbers, first_lines = [self._next_line + at for at in starts], [lines[at] for at in starts]
            if rows:
                yield CsvBatch(self._decode(rows), numbers, first_lines)
            self._next_line += used
            lines = lines[used:]

    def _reader(self, lines: list[str]) -> Any:
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)

    def _split(self, lines: list[str], may_continue: bool) -> tuple[list[list[str]], Sequence[int], int]:
        """Rows of full width, the line each starts on, and the lines used. A broken row comes out empty."""
        width = len(self._header)
        try:
            rows = list(self._reader(lines))
            if len(rows) == len(lines) and set(map(len, rows)) == {width} and all(map(any, rows)):
                return rows, range(len(lines)), len(lines)
        except csv.Error:
            pass
        rows, starts, at = [], [], 0
        end = len(lines) - _LINES_PER_ROW if may_continue else len(lines)
        while at < end:
            reader = self._reader(lines[at : at + _LINES_PER_ROW] if '"' in lines[at] else [lines[at]])
            try:
                row = next(reader)
                is_broken = any(map(str.strip, row[width:])) or (reader.line_num > 1 and len(row) != width)
            except csv.Error:
                is_broken = True
            if is_broken or any(map(str.strip, row)):
                rows.append([] if is_broken else (row + [""] * width)[:width])
                starts.append(at)
            # After a stray quote, only its own line is lost.
            at += 1 if is_broken else reader.line_num
        return rows, starts, at

    def _decode(self, rows: list[list[str]]) -> Decoded:
        blank = [""] * len(self._header)
        whole = rows if all(rows) else [row or blank for row in rows]
        columns: dict[str, Any] = dict.fromkeys(self._names, repeat(None))
        transposed = list(zip(*whole, strict=True))
        for name in self._names:
            if name.lower() in self._header:
                columns[name] = list(map(str.strip, transposed[self._header.index(name.lower())]))
        for name in ("value", *self._kind.numeric):
            if name.lower() in self._header:
                columns[name] = self._plain_numbers(columns[name])
        for name in {"unit", "id"}.intersection(self._header):
            column = "\n".join(columns[name])
            if "E+" in column and (rounded := _ROUNDED_ID.search(column)):
                raise CsvError(f"the {name} {rounded[0]} was rounded by a spreadsheet; export that column as text")
        for name in {"unit", "id", "value"}.intersection(self._header):
            columns[name] = map(_NULLS.get, columns[name], columns[name])
        cells = list(map(self._cells, *columns.values()))
        if whole is not rows:
            cells = [each if row else None for each, row in zip(cells, rows, strict=True)]
        try:
            return to_rows(self._convert(cells, self._batch_type), self._kind, {})
        except UNDECODABLE:
            return decode(cells, self._kind, partial(self._convert, type=self._kind.struct), self._fields)

    def _fields(self, cells: Any) -> dict[str, Any]:
        if cells is None:
            raise Malformed(Fault.INVALID_CSV_ROW)
        return dict(zip(self._names, msgspec.structs.astuple(cells), strict=True))

    def _plain_numbers(self, cells: list[str]) -> list[str]:
        column = "\n".join(cells)
        if any(space in column for space in " \xa0\u202f"):
            cells = [_GROUPING_SPACE.sub("", cell) for cell in cells]
        if self._delimiter != "," and (point := _GROUPED_BY_POINT.search(column)):
            self._ambiguous_point = point[0]
        if "," in column:
            cells = [self._without_comma(cell) if "," in cell else cell for cell in cells]
        if self._decimal_comma and self._ambiguous_point:
            raise CsvError(
                f"the value {self._ambiguous_point} is ambiguous beside {self._decimal_comma}; "
                "export numbers without thousands separators"
            )
        return cells

    def _without_comma(self, cell: str) -> str:
        is_decimal, is_grouped = _DECIMAL_COMMA.fullmatch(cell), _GROUPED_BY_COMMA.fullmatch(cell)
        if is_decimal and (self._delimiter == ";" or not is_grouped):
            self._decimal_comma = cell
            return cell.replace(".", "").replace(",", ".")
        if is_decimal:
            raise CsvError(f"the value {cell} is ambiguous; export numbers with a decimal point and no commas")
        return cell.replace(",", "") if is_grouped else cell


def _find_header(text: TextIO) -> tuple[int, str, list[str]]:
    """The number of the line after the header, the delimiter, and the columns."""
    closest: list[str] = []
    for number, line in enumerate(islice(text, _LINES_BEFORE_HEADER), start=1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if set(REQUIRED) <= set(header):
                if repeated := [name for name in _FIELDS if header.count(name) > 1]:
                    raise CsvError(f"the column {repeated[0]} appears twice; rename one")
                return number + 1, delimiter, header
            closest = max(closest, header, key=lambda cells: (len(set(REQUIRED) & set(cells)), len(cells)))
    missing = ", ".join(name for name in REQUIRED if name not in closest)
    raise CsvError(f"no column named {missing} (found {', '.join(closest)[:200]!r}); a header needs event, unit and ts")
