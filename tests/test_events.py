import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor.keys import key_of
from streams.events import decode_json

GOOD = {"event": "purchase", "unit": "u1", "ts": "2027-01-04T10:00:00Z", "value": 12.5}
EXPOSED = {"event": "exposure", "unit": "u1", "ts": 1, "experiment": "e", "variant": "treatment"}
TEN_O_CLOCK = 1_799_056_800_000_000


def encoded(base=GOOD, **changes):
    return json.dumps({key: value for key, value in (base | changes).items() if value is not ...}).encode()


def row(record):
    decoded = decode_json([record])
    assert decoded.rejects == {}
    return decoded.rows[0]


@pytest.mark.parametrize(
    "ts",
    [
        "2027-01-04T10:00:00Z",
        "2027-01-04T10:00:00.000000000Z",
        "2027-01-04T12:00:00+02:00",
        "2027-01-04T04:30:00-0530",
        "2027-01-04 10:00:00",
        "2027-01-04 10:00:00 UTC",
        "2027-01-04 11:00:00+01",
        "2027-01-04T10:00Z",
        "20270104T100000Z",
        1_799_056_800,
        1_799_056_800.0,
        "1799056800",
        1_799_056_800_000,
        "1799056800000",
        1_799_056_800_000_000,
        1_799_056_800_000_000_000,
    ],
)
def test_spellings_of_one_instant(ts):
    assert row(encoded(ts=ts))["ts"] == TEN_O_CLOCK


@given(st.datetimes(datetime(1970, 1, 1), datetime(9999, 12, 31)), st.sampled_from(["", "Z"]))  # noqa: DTZ001
def test_any_time_is_read_to_the_microsecond(moment, zone):
    expected = (moment.replace(tzinfo=UTC) - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)
    assert row(encoded(ts=moment.isoformat() + zone))["ts"] == expected


@given(
    st.integers(-(2**70), 2**70)
    | st.sampled_from([2**n + d for n in (5, 7, 8, 15, 16, 31, 32, 63, 64) for d in (-1, 0, 1)]),
    st.sampled_from([1, -1]),
)
def test_a_number_and_its_text_are_one_unit(number, sign):
    assert row(encoded(unit=sign * number))["unit"] == key_of(str(sign * number))


@given(st.text(min_size=1, max_size=300) | st.just("x" * 70_000), st.booleans())
def test_a_unit_is_its_text_however_it_is_escaped(unit, escaped):
    assert row(json.dumps(GOOD | {"unit": unit}, ensure_ascii=escaped).encode())["unit"] == key_of(unit)


@pytest.mark.parametrize(
    ("untidy", "tidy"),
    [
        (encoded(value="12.5"), encoded()),
        (encoded(value=None), encoded(value=0)),
        (encoded(value=...), encoded(value=0)),
        (encoded(unit=7.0), encoded(unit="7")),
        (encoded(id=7), encoded(id="7")),
        (encoded(id=""), encoded()),
        (encoded(variant={"a": [1]}, cart=[{"unit": "other"}]), encoded()),
        (encoded(EXPOSED, value="blue", id=[1]), encoded(EXPOSED)),
        (encoded(EXPOSED, variant=True), encoded(EXPOSED, variant="true")),
        (encoded(EXPOSED, variant=0), encoded(EXPOSED, variant="0")),
    ],
)
def test_untidy_events_equal_tidy_ones(untidy, tidy):
    assert row(untidy) == row(tidy)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (b"", "invalid_json"),
        (encoded()[:-1], "invalid_json"),
        (encoded() + encoded(), "invalid_json"),
        (encoded(value=float("nan")), "invalid_json"),
        (b'{"cart":' + b"[" * 100_000, "invalid_json"),
        (encoded().replace(b"u1", b"\xe9"), "not_utf8"),
        (b"[1, 2]", "not_an_object"),
        (b"null", "not_an_object"),
        (encoded(event=...), "missing_event"),
        (encoded(unit=...), "missing_unit"),
        (encoded(unit=""), "missing_unit"),
        (encoded(unit=None), "missing_unit"),
        (encoded(unit=1.5), "invalid_unit"),
        (encoded(unit=1.2345678901234567e18), "invalid_unit"),
        (encoded(unit={"id": 1}), "invalid_unit"),
        (encoded(ts=...), "missing_ts"),
        (encoded(ts="01/04/2027 10:00"), "invalid_ts"),
        (encoded(ts="2027-02-30T10:00:00Z"), "invalid_ts"),
        (encoded(ts="0001-01-01T00:00:00+01:00"), "invalid_ts"),
        (encoded(ts=-1), "invalid_ts"),
        (encoded(ts=1e300), "invalid_ts"),
        (encoded(ts="nan"), "invalid_ts"),
        (encoded(ts=True), "invalid_ts"),
        (encoded(value="NaN"), "invalid_value"),
        (encoded(value="$12"), "invalid_value"),
        (encoded(value=1e16), "invalid_value"),
        (encoded().replace(b"12.5", b"1e999"), "invalid_value"),
        (encoded(id=[1]), "invalid_id"),
        (encoded(EXPOSED, experiment=...), "missing_experiment"),
        (encoded(EXPOSED, variant=None), "missing_variant"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_malformed_event_is_rejected_with_its_reason_and_alone(record, reason):
    decoded = decode_json([encoded(), record, encoded(EXPOSED)])
    assert decoded.rejects == {1: reason}
    assert decoded.rows.tolist() == [row(encoded()).item(), (0, 0, 0, 0, 0.0), row(encoded(EXPOSED)).item()]


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
)
odd_events = st.builds(
    lambda base, changes: encoded(base, **changes),
    st.sampled_from([GOOD, EXPOSED]),
    st.dictionaries(st.sampled_from([*GOOD, *EXPOSED, "id"]), anything, max_size=3),
)
damaged = st.builds(
    lambda at, junk: encoded()[:at] + junk + encoded()[at + 1 :], st.integers(0, 80), st.binary(max_size=3)
)


@given(st.lists(odd_events | damaged | st.binary(max_size=20), max_size=20))
def test_no_record_changes_how_another_is_read(records):
    together = decode_json(records)
    for position, record in enumerate(records):
        alone = decode_json([record])
        assert (together.rows[position], together.rejects.get(position)) == (alone.rows[0], alone.rejects.get(0))


@pytest.mark.parametrize("count", [0, 15, 16, 65_535, 65_536])
def test_batches_of_every_size(count):
    assert decode_json([encoded()] * count).rows.tolist() == [row(encoded()).item()] * count
