"""`make calibrate`: print the tables of docs/statistics.md, and fail if a target is missed."""

import argparse
import multiprocessing
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from calibration.tables import Row, Table, tables, units_of
from calibration.trials import Outcome

_rows: dict[str, Row] = {}  # inherited by the workers


def _run_once(name: str, number: int) -> list[Outcome]:
    return _rows[name].trial.run(np.random.default_rng([zlib.crc32(name.encode()), number]))


def measure(row: Row, runs: int, mapper: Callable[..., Iterable[list[Outcome]]] = map) -> list[Outcome]:
    """The same outcomes for the same name and runs, however many processes share the work."""
    _rows[row.trial.name] = row
    draws = range(-(-int(runs * row.share_of_runs) // row.trial.assignments))
    return [outcome for outcomes in mapper(partial(_run_once, row.trial.name), draws) for outcome in outcomes]


def misses(row: Row, outcomes: list[Outcome]) -> list[str]:
    return [f"{row.trial.name}: {miss}" for target in row.targets if (miss := target(outcomes))]


def _cell(table: Table, outcomes: list[Outcome], column: str) -> str:
    units = units_of(outcomes, column)
    if not table.shows_medians:
        is_absent = column not in outcomes[0] and column != column.lower()  # a peer that took no part
        return "" if is_absent else f"{np.isfinite(units).mean():.1%}"
    median = np.median(units)
    return f"{float(f'{median:.3g}'):,.0f}" if np.isfinite(median) else "later"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--scale", type=float, default=1.0, help="shorten the runs in which nothing should happen")
    parser.add_argument("--only", default="", help="a regular expression for 'table: row'")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--online-retail", type=Path, help="the Online Retail data set, as a gzipped CSV file")
    options, missed = parser.parse_args(), []
    chosen = [
        table._replace(rows=[row for row in table.rows if re.search(options.only, f"{table.title}: {row.trial.name}")])
        for table in tables(options.scale, options.online_retail)
    ]
    _rows.update({row.trial.name: row for table in chosen for row in table.rows})
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for table in (each for each in chosen if each.rows):
            print(f"\n| {table.title} | runs | {' | '.join(table.columns)} |\n|---|{'--:|' * (1 + len(table.columns))}")
            for row in table.rows:
                started = time.monotonic()
                outcomes = measure(row, options.runs, pool.imap)
                cells = (_cell(table, outcomes, column) for column in table.columns)
                print(f"| {row.trial.name} | {len(outcomes):,} | {' | '.join(cells)} |", flush=True)
                print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)
                missed += misses(row, outcomes)
    print("", *(f"Missed: {each}" for each in missed), sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
