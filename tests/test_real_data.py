"""Two published experiments, turned into events, against their reference units and means."""

import csv
import gzip
import random
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.helpers import T0, event, exposure, messages, replayed

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

COOKIE_CATS_PLAN = """
metrics:
  retention_1: {kind: conversion, event: back_after_1_day}
  retention_7: {kind: conversion, event: back_after_7_days}
  sum_gamerounds: {kind: sum, event: rounds}
experiments:
  e:
    control: gate_30
    guardrails: {retention_1: {}, retention_7: {}, sum_gamerounds: {}}
    ramp: [{split: {gate_30: 50, gate_40: 50}}]
"""
HILLSTROM_PLAN = """
metrics:
  visit: {kind: conversion, event: visit}
  spend: {kind: sum, event: purchase}
experiments:
  e:
    control: No E-Mail
    guardrails: {visit: {}, spend: {}}
    ramp: [{split: {No E-Mail: 33.33, Mens E-Mail: 33.33, Womens E-Mail: 33.33}}]
"""


def cookie_cats_player(_, row):
    outcomes = [("rounds", {"value": int(row["sum_gamerounds"])})]
    if row["retention_1"] == "TRUE":
        outcomes.append(("back_after_1_day", {}))
    if row["retention_7"] == "TRUE":
        outcomes.append(("back_after_7_days", {}))
    return int(row["userid"]), row["version"], outcomes


def hillstrom_customer(number, row):
    outcomes = [("visit", {})] if row["visit"] == "1" else []
    if row["conversion"] == "1":
        outcomes.append(("purchase", {"value": float(row["spend"])}))
    return f"customer-{number}", row["segment"], outcomes


class Study(NamedTuple):
    file: str
    plan: str
    read_unit: object
    units: dict
    means: dict  # in the order of `units`


STUDIES = {
    "cookie_cats": Study(
        "cookie_cats.csv.gz",
        COOKIE_CATS_PLAN,
        cookie_cats_player,
        {"gate_30": 44_700, "gate_40": 45_489},
        {
            "retention_1": [0.448188, 0.442283],
            "retention_7": [0.190201, 0.182000],
            "sum_gamerounds": [52.456264, 51.298776],
        },
    ),
    "hillstrom": Study(
        "hillstrom.csv.gz",
        HILLSTROM_PLAN,
        hillstrom_customer,
        {"No E-Mail": 21_306, "Mens E-Mail": 21_307, "Womens E-Mail": 21_387},
        {"visit": [0.106167, 0.182757, 0.151400], "spend": [0.652789, 1.422617, 1.077202]},
    ),
}


def events_of(study, seed=1):
    """The data has no times: units arrive in file order, about one a second, and act within a minute."""
    rng, now, events = random.Random(seed), T0, []
    with gzip.open(DATA / study.file, "rt", newline="") as file:
        for number, row in enumerate(csv.DictReader(file)):
            unit, arm, outcomes = study.read_unit(number, row)
            now += rng.expovariate(1)
            events.append(exposure(unit, arm, round(now, 3)))
            events += [event(name, unit, round(now + rng.uniform(1, 60), 3), **more) for name, more in outcomes]
    return events


@pytest.fixture(scope="module", params=STUDIES)
def study(request):
    study = STUDIES[request.param]
    if not (DATA / study.file).exists():
        pytest.skip(f"{study.file} is not in {DATA}")
    return study


@pytest.fixture(scope="module")
def events(study):
    return events_of(study)


def assert_reference(status, study, events):
    assert (status["events"]["read"], status["events"]["rejected"]) == (len(events), 0)
    experiment = status["experiments"]["e"]
    assert experiment["units"] == study.units
    for metric, reference in study.means.items():
        means = [experiment["metrics"][metric][arm]["mean"] for arm in study.units]
        assert means == pytest.approx(reference, rel=0, abs=5e-7), metric


def test_replay_gives_the_reference(study, events, tmp_path):
    assert_reference(replayed(tmp_path, study.plan, events), study, events)


def test_serve_gives_the_reference(study, events, deployment):
    topics = deployment.add_topic("exposures", 3), deployment.add_topic("metrics", 4)
    deployment.produce(messages(events, *topics))
    assert_reference(deployment.serve(study.plan).status_after(len(events)), study, events)
