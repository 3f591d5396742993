"""`rampguard check --live`: try each flag's credentials, permissions and shape before they are needed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import aiohttp

from alerts.flags.factory import open_switch
from alerts.outbox import DeliveryFailed
from alerts.secrets import SecretError, load_secret
from monitor.flags import FlagState
from monitor.plan import Experiment, Plan

LONGEST_WAIT = 61.0  # seconds, for a rate limit

Result = TypeVar("Result")


def check_flags(plan: Plan, plan_folder: Path) -> bool:
    """Print what was found. False if anything failed."""
    return asyncio.run(_check_all(plan, plan_folder))


async def _check_all(plan: Plan, plan_folder: Path) -> bool:
    flags = {name: experiment.flag for name, experiment in plan.experiments.items() if experiment.flag}
    failures = 0
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:
        for name, flag in flags.items():
            service = flag.service_among(plan.flag_services)
            print(f"\n{name}: flag {flag.key_for(name)} in {service} ({plan.flag_services[service].kind})", flush=True)
            try:
                async for line in _check(plan, name, service, plan_folder, session):
                    print(f"  {line}")
            except (DeliveryFailed, SecretError) as failure:
                print(f"  FAILED: {failure}")
                failures += 1
    print(f"\n{failures} of {len(flags)} flags failed." if flags else "\nNo experiment has a flag, so none was tried.")
    return not failures


async def _check(
    plan: Plan, name: str, service: str, plan_folder: Path, session: aiohttp.ClientSession
) -> AsyncIterator[str]:
    if plan.flag_services[service].kind == "flagd":
        yield "ok: rampguard serves this flag itself, so it needs no credentials"
        yield "not proven: that flagd fetches it, or which stage it serves now"
        return
    switch = open_switch(plan, name, {service: load_secret(service, plan.flag_services[service], plan_folder)}, session)
    for finding in await _patiently(switch.probe):
        yield f"{'ok' if finding.is_proven else 'not proven'}: {finding.text}"
    yield _standing(plan.experiments[name], await _patiently(switch.read))


async def _patiently(attempt: Callable[[], Awaitable[Result]]) -> Result:
    """Many flags can take more than one window of a rate limit."""
    try:
        return await attempt()
    except DeliveryFailed as failure:
        if failure.is_final or not 0 < failure.retry_after <= LONGEST_WAIT:
            raise
        print(f"  waiting {failure.retry_after:.0f} s: {failure}", flush=True)
        await asyncio.sleep(failure.retry_after + 0.1)
    return await attempt()


def _standing(experiment: Experiment, state: FlagState | None) -> str:
    if state is None:
        return "not proven: what the flag serves; it reports no state, so a change by hand would go unseen"
    if not (state.is_on or state.split):
        return "now: off"
    stages = [
        str(number) for number, stage in enumerate(experiment.ramp) if state._replace(is_on=True).serves(stage.split)
    ]
    split = ", ".join(f"{arm} {percent:g}%" for arm, percent in state.split.items()) or "nobody"
    match = f"stage {' and '.join(stages)}" if stages else "no stage of the plan"
    return f"now: {'on, serving' if state.is_on else 'off; when on it would serve'} {split}, which is {match}"
