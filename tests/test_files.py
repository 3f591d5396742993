import gzip

import numpy as np
import pytest

from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.segments import Segments
from streams.files import UnusableFile, read_file
from streams.selection import Selection
from tests.helpers import event, exposure, json_lines, plan, rows_of

EVENTS = [
    exposure("u1", "treatment", "2027-01-04T10:00:00Z"),
    event("purchase", "u1", "2027-01-04T10:02:10Z", value=1234.5),
    event("purchase", "007", "2027-01-04T10:03:00Z", id="a"),
]
JSON = json_lines(EVENTS)
HEADER = "event,unit,ts,experiment,variant,value,id,note\n"
ROWS = """\
exposure,u1,2027-01-04T10:00:00Z,e,treatment,,,
purchase,u1,2027-01-04T10:02:10Z,,,1234.5,,hello
purchase,007,2027-01-04T10:03:00Z,,,,a,
"""
CSV = HEADER + ROWS
SEMICOLONS = CSV.replace(",", ";")


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    batches = list(read_file(path, Selection(Layout(parse_plan(plan())), Segments([])), lambda _: None))
    rows = np.concatenate([batch.rows for batch in batches])
    rejects = [(reject.line, reject.reason) for batch in batches for reject in batch.rejects]
    return rows.tolist(), sum(batch.counts.read for batch in batches), rejects


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", JSON),
        ("no-extension", JSON),
        ("windows.jsonl", "\ufeff" + JSON.replace("\n", "\r\n")),
        ("old-mac.jsonl", JSON.replace("\n", "\r")),
        ("blank-lines.jsonl", "\n" + JSON.replace("\n", "\n  \n")),
        ("no-last-newline.jsonl", JSON.strip()),
        ("zipped.jsonl.gz", gzip.compress(JSON.encode(), mtime=0)),
        ("plain.csv", CSV),
        ("csv.txt", CSV),
        ("zipped.CSV.GZ", gzip.compress(CSV.encode(), mtime=0)),
        ("windows.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("old-mac.csv", CSV.replace("\n", "\r")),
        ("tabs.tsv", CSV.replace(",", "\t")),
        ("semicolons.csv", "sep=;\n" + SEMICOLONS),
        ("decimal-comma.csv", SEMICOLONS.replace("1234.5", "1234,5")),
        ("grouped-european.csv", SEMICOLONS.replace("1234.5", "1.234,50")),
        ("grouped.csv", CSV.replace("1234.5", '"1,234.50"')),
        ("grouped-by-space.csv", SEMICOLONS.replace("1234.5", "1\u202f234,50")),
        ("header-case.csv", HEADER.title() + ROWS),
        ("spaces.csv", CSV.replace(",", " , ")),
        ("title.csv", "Checkout events,,,\n\n" + CSV),
        ("blank-rows.csv", CSV.replace("\n", "\n,,,,,,,\n\n")),
        ("short-rows.csv", CSV.replace(",,,\n", "\n").replace(",\n", "\n")),
        ("trailing-commas.csv", HEADER + ROWS.replace("\n", ",,\n")),
        ("null-markers.csv", CSV.replace(",,,\n", ",NA,NA,\n").replace("5,,", "5,NULL,")),
        ("line-break-in-a-cell.csv", CSV.replace("hello", '"two,\nlines"')),
        ("latin-1-property.csv", CSV.replace("hello", "café").encode("latin-1")),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == (rows_of(EVENTS).tolist(), 3, [])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('purchase,u2,1,,,,,"an open quote', "invalid_csv_row"),
        ("purchase,u2,1,,,12,50,,shifted", "invalid_csv_row"),
        ("purchase,NULL,1,,,,,", "missing_unit"),
        ("purchase,u2,1/4/2027 10:00,,,,,", "invalid_ts"),
        ("purchase,u2,1,,,NaN,,", "invalid_value"),
        ("purchase,caf\udce9,1,,,,,", "not_utf8"),
    ],
)
@pytest.mark.parametrize("copies", [1, 133, 194, 199, 200, 1500])
def test_a_bad_csv_row_costs_only_itself(tmp_path, line, reason, copies):
    quoted = ROWS.replace("hello", '"two\nlines"')
    content = (HEADER + ROWS * copies + line + "\n" + quoted * copies).encode(errors="surrogateescape")
    expected = (rows_of(EVENTS).tolist() * 2 * copies, 6 * copies + 1, [(3 * copies + 2, reason)])
    assert read(tmp_path, "events.csv", content) == expected


def test_a_bad_json_line_is_found_by_its_number(tmp_path):
    rows, count, rejects = read(tmp_path, "events.jsonl", JSON * 5000 + '\n{"event":\n' + JSON)
    assert (len(rows), count, rejects) == (15_003, 15_004, [(15_002, "invalid_json")])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV.replace("unit", "user_id"), "no column named unit .*user_id"),
        ("a.csv", CSV.replace("note", "Unit"), "unit appears twice"),
        ("a.csv", CSV.encode("utf-16"), "UTF-8"),
        ("a.csv", CSV.replace("1234.5", '"1,234"'), "1,234 is ambiguous"),
        ("a.csv", SEMICOLONS.replace("1234.5", "1.234") + "purchase;u;1;;;2,5;;\n", "1.234 is ambiguous"),
        ("a.csv", CSV.replace("007", "1.23457E+15"), "rounded by a spreadsheet"),
        ("a.json", f"[{JSON}]", "JSON array"),
        ("a.jsonl.gz", gzip.compress(JSON.encode(), mtime=0)[:-20], "ended before"),
        ("a.jsonl.gz", JSON, "Not a gzipped file"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_an_unusable_or_ambiguous_file_names_the_cause(tmp_path, name, content, cause):
    with pytest.raises(UnusableFile, match=cause):
        read(tmp_path, name, content)
