"""One run: inject the faults under load, let things settle, and collect what is left."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from chaos.cast import STAGED, STEADY
from chaos.checks import Outcome, decisions_are_delivered
from chaos.faults import FAULTS, Injection, is_fair_takeover
from chaos.recount import recount
from chaos.world import PATIENCE, World
from devtools.deployment import Worker, eventually

_TIME_FOR_VERDICTS = 4  # seconds; a mismatch is called only once it has lasted for three


class Trial(NamedTuple):
    outcome: Outcome
    stuck: list[str]  # what did not heal by itself; the faults stop at the first
    exits: list[str]  # the last words of each worker that ended unprompted


def run_trial(folder: Path, seed: int, episodes: list[list[Injection]], tell: Callable[[str], None]) -> Trial:
    injections, stuck = [it for episode in episodes for it in episode], []
    with ExitStack() as stack:
        world = World(stack, folder, seed, len(injections))
        world.await_calm()
        for number, episode in enumerate(episodes):
            names, began = " + ".join(it.fault for it in episode), time.time()
            if len(world.load.harming) <= number * len(world.cast.harmful) / len(episodes):
                world.load.begin_harm()
            try:
                _play(world, episode)
            except TimeoutError as error:
                stuck.append(f"after {names}: {' '.join(str(error).split())}")
                break
            tell(f"{time.strftime('%X', time.localtime(began))} {names}: {time.time() - began:.1f} s")
        # Whatever is still missing when patience ends is for the checks to name.
        with suppress(TimeoutError):
            eventually(lambda: _has_played_out(world), 0 if stuck else PATIENCE)
        world.load.close()
        world.feed.flush()
        outcome = _collect(world, injections, 0 if stuck else PATIENCE)
        return Trial(outcome, stuck, [_last_words(each) for each in world.fleet.unprompted_exits])


def _last_words(worker: Worker) -> str:
    line = worker.log().strip().rpartition("\n")[2]
    try:
        return json.loads(line)["message"]
    except ValueError:
        return line


def _play(world: World, episode: list[Injection]) -> None:
    def inject(it: Injection) -> None:
        time.sleep(it.delay)
        FAULTS[it.fault].inject(world, it)

    with ThreadPoolExecutor() as pool:
        list(pool.map(inject, episode))
    recovery = world.await_judging(time.time())
    for it in episode:
        it.recovery = recovery
    world.await_calm()


def _has_played_out(world: World) -> bool:
    flags, first_splits = world.hook.flags, world.cast.first_splits()
    has_stepped = any(flags[name].split != first_splits[name] for name in world.cast.ramps)
    is_harm_over = not any(flags[name].on for name in world.load.harming)
    return has_stepped and is_harm_over and time.time() > world.cast.second_stage + 2


def _collect(world: World, injections: list[Injection], patience: float) -> Outcome:
    ended = time.time()
    starts = dict.fromkeys([STEADY, *world.load.harming], 0.0) | {STAGED: world.cast.second_stage}
    expected = recount(world.feed.events, starts)

    def outcome() -> Outcome:
        return Outcome(
            expected=expected,
            status=world.get("status"),
            log=world.audit_log(),
            archive=world.archive(),
            deliveries={name: each.decisions() for name, each in world.receivers.items()},
            harmful=world.load.harming,
            flags_on={name for name, flag in world.hook.flags.items() if flag.on},
            flag_commands=world.flag_commands(),
            acknowledged=world.feed.acknowledged,
            blind=[it.blind for it in injections if it.blind],
            takeovers=[it.takeover for it in injections if is_fair_takeover(it)],
        )

    def at_rest() -> Outcome | None:
        """Ramps go on stepping, so a decision may be on its way at any one look."""
        found = outcome()
        return found if found.status["data"]["state"] == "current" and not any(decisions_are_delivered(found)) else None

    try:
        eventually(lambda: world.probe.is_judging_past(ended + _TIME_FOR_VERDICTS), patience)
        return eventually(at_rest, patience / 3)
    except TimeoutError:
        return outcome()
