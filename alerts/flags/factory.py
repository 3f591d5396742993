"""Make the switch that an experiment's flag stands for."""

from collections.abc import Hashable, Mapping
from weakref import WeakKeyDictionary

import aiohttp

from alerts.flags.allowance import Allowance
from alerts.flags.flagd import ServedSwitch
from alerts.flags.growthbook import GrowthBook
from alerts.flags.launchdarkly import LaunchDarkly
from alerts.flags.switch import Switch
from alerts.flags.target import Target
from alerts.flags.unleash import Unleash
from alerts.flags.webhook import WebhookSwitch
from monitor.plan import Plan

_VENDORS: dict[str, type[Unleash | LaunchDarkly | GrowthBook]] = {
    "unleash": Unleash,
    "launchdarkly": LaunchDarkly,
    "growthbook": GrowthBook,
}
_allowances: WeakKeyDictionary[aiohttp.ClientSession, dict[Hashable, Allowance]] = WeakKeyDictionary()


def open_switch(plan: Plan, experiment: str, secrets: Mapping[str, bytes], session: aiohttp.ClientSession) -> Switch:
    """`secrets` is by flag service. Switches of one session and token share a rate limit, also across plans."""
    flag = plan.experiments[experiment].flag
    name = plan.flag_service_of(experiment)
    if flag is None or name is None:
        raise ValueError(f"{experiment} has no flag")
    if plan.flag_services[name].kind == "flagd":
        return ServedSwitch()
    service, secret = plan.flag_services[name], secrets[name]
    target = Target(experiment, flag, service, plan.experiments[experiment].arms)
    if service.kind == "webhook":
        return WebhookSwitch(target, secret, session)
    allowance = _allowances.setdefault(session, {}).setdefault((service.url, secret), Allowance())
    return _VENDORS[service.kind](target, secret.decode(), session, allowance)
