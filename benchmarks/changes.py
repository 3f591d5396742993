"""`make bench-changes`: what a new stage and an edited plan cost a worker that holds the reference workload."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import islice

from benchmarks.workload import Workload
from monitor import commands
from monitor.fold import Fold
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.retiming import retime
from monitor.situation import Situation
from monitor.standing import Standing
from rampguard.warm_up import warm_up
from streams.checkpoints import carried_over
from streams.events import decode_json
from streams.shard import Shard, Sources

LATER_STAGES = "".join(f", {{split: {{control: {100 - n}, treatment: {n}}}}}" for n in (60, 70, 80, 90))


def timed(name: str, action: Callable[[], object]) -> object:
    started = time.process_time()
    result = action()
    print(f"{name:<32}{1000 * (time.process_time() - started):7,.0f} ms")
    return result


def main() -> None:
    warm_up()
    workload, standings = Workload(), defaultdict(Standing)
    text = workload.plan().replace("50}}]", f"50}}}}{LATER_STAGES}]")
    plan, records = parse_plan(text), (record for _, record in workload.records())
    fold = Fold(Layout(plan, standings))
    while batch := list(islice(records, 10_000)):
        rows = decode_json(batch).rows
        fold.add(rows, now := int(rows["ts"][-1]))
        fold.forget(now)
    print(f"{fold.tally.units.sum():,} enrolments in {len(plan.experiments)} experiments of five stages")

    standings["exp-0"].extend(commands.set_split(Situation.unmeasured(plan, "exp-0", standings["exp-0"], now), stage=1))
    layout = timed("a new layout", lambda: Layout(plan, standings))
    if not timed("starting a planned stage", lambda: retime(fold, layout)):
        raise RuntimeError("the stage did not start in place")
    edited = timed("reading an edited plan", lambda: Layout(parse_plan(text.replace("exp-1:", "other:")), standings))
    timed("copying the units for it", lambda: asyncio.run(carried_over(Shard(fold, Sources()), edited)))


if __name__ == "__main__":
    main()
