"""Record batches, as aiokafka's own builder writes them, through a reader's cursor."""

import json

import pytest
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from hypothesis import given
from hypothesis import strategies as st

from monitor.fold import Fold
from monitor.keys import key_of
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from streams.broker import Fetched
from streams.cursors import Cursor, take_in_time_order
from streams.records import unpack
from streams.selection import Selection
from tests.helpers import T0, event, plan

SIZED = st.binary(max_size=3) | st.binary(min_size=70, max_size=200)
RECORDS = st.tuples(st.integers(1, 300), st.none() | SIZED, st.none() | SIZED, st.lists(SIZED, max_size=2))


def batch_of(records, codec=0):
    """From (offset, key, value, header values)."""
    builder = DefaultRecordBatchBuilder(2, codec, False, -1, -1, -1, 1 << 24)
    for offset, key, value, headers in records:
        builder.append(offset, 1000 * T0 + offset, key, value, [("name", each) for each in headers])
    return bytes(builder.build())


def slices_of(values):
    layout = Layout(parse_plan(plan()))
    cursor = Cursor(("topic", 0), None, Selection(layout, Fold(layout).segments), shards=2)
    cursor.accept(Fetched(None, len(values), data=batch_of((n, None, each, []) for n, each in enumerate(values))), 0)
    return list(cursor.slices)


def purchase(unit, **options):
    return json.dumps(event("purchase", unit, T0), **options).encode()


@given(st.lists(RECORDS, min_size=1, max_size=8), st.integers(0, 4), st.integers(0, 600))
def test_values_and_offsets_come_out_as_they_went_in(drawn, codec, start):
    """Offsets have gaps, as after compaction."""
    records = [(sum(gap for gap, *_ in drawn[: n + 1]), *rest) for n, (_, *rest) in enumerate(drawn)]
    unpacked = unpack(list(Fetched(None, data=batch_of(records, codec)).batches(0)), start)
    expected = [(offset, value) for offset, _, value, _ in records if offset >= start and value is not None]
    assert list(zip(unpacked.offsets.tolist(), unpacked.values(), strict=True)) == expected


def test_a_batch_that_is_cut_short_is_refused():
    [whole] = Fetched(None, data=batch_of([(0, b"key", b"value", []), (1, None, b"more", [b"header"])])).batches(0)
    for size in range(len(whole.body)):
        with pytest.raises(CorruptRecordException):
            unpack([whole._replace(body=whole.body[:size])], 0)


def test_a_record_is_one_event_whatever_its_lines():
    two = purchase("b") + b"\n" + purchase("c")
    [only] = slices_of([purchase("a", indent=2), two, b"", purchase("d") + b"\n"])
    assert only.rows["unit"].tolist() == [key_of("a"), key_of("d")]
    assert only.offsets.tolist() == [0, 3]
    assert only.rejects == [(1, "invalid_json", two), (2, "invalid_json", b"")]


def test_a_large_batch_is_cut_into_slices_that_each_end_where_the_next_begins():
    slices = slices_of([None if n % 7 == 0 else purchase(n) for n in range(6000)])
    assert len(slices) > 1
    assert [each.end for each in slices] == [*(each.offsets[0] for each in slices[1:]), 6000]
    units = [unit for each in slices for unit in each.rows["unit"].tolist()]
    assert units == [key_of(str(n)) for n in range(6000) if n % 7]


def test_an_open_transaction_soon_stops_its_partitions_progress():
    layout = Layout(parse_plan(plan()))
    cursor = Cursor(("topic", 0), None, Selection(layout, Fold(layout).segments), shards=2)

    def read_until(second, is_open):
        cursor.accept(Fetched(None, 0, is_open), second * SECOND)
        take_in_time_order([cursor], shards=2)
        return cursor.as_of // SECOND

    fetches = [(100, False), (101, True), (130, True), (700, True), (701, False)]
    assert [read_until(*each) for each in fetches] == [100, 101, 103, 103, 701]
