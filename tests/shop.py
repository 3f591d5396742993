"""One metric of every kind, as a plan says it and as the recount defines it, and traffic for them all."""

import random

from tests.helpers import EVEN, T0, crowd, event, plan
from tests.recount import mean, quantile, ratio, weighted

KINDS_YAML = """
metrics:
  conversion: {kind: conversion, event: purchase}
  quick: {kind: conversion, event: purchase, window: 20s}
  revenue: {kind: sum, event: purchase}
  capped: {kind: sum, event: purchase, cap: 40}
  robust: {kind: sum, event: purchase, cap: auto}
  dutch: {kind: sum, event: purchase, where: {country: NL}}
  failures: {kind: count, event: request, where: {status: {min: 500}}, better: lower}
  failure_rate:
    {kind: ratio, numerator: {event: request, where: {status: {min: 500}}}, denominator: request, better: lower}
  basket: {kind: ratio, numerator: {kind: sum, event: purchase}, denominator: purchase}
  checkout:
    {kind: ratio, numerator: {kind: conversion, event: purchase}, denominator: {kind: conversion, event: cart}}
  p50: {kind: quantile, event: request, q: 0.5, better: lower}
  p95: {kind: quantile, event: request, q: 0.95, better: lower}
  p99: {kind: quantile, event: request, q: 99%, where: {status: 200}, better: lower}
  worth: {kind: oec, parts: {capped: 1, failures: -2}}
"""
_FAILURES = ("count", "request", lambda each: each["status"] >= 500)
KINDS = {
    "conversion": mean("conversion", "purchase"),
    "quick": mean("conversion", "purchase", lambda each: each["after"] <= 20),
    "revenue": mean("sum", "purchase"),
    "capped": mean("sum", "purchase"),
    "robust": mean("sum", "purchase"),
    "dutch": mean("sum", "purchase", lambda each: each["country"] == "NL"),
    "failures": mean(*_FAILURES),
    "failure_rate": ratio(_FAILURES, ("count", "request")),
    "basket": ratio(("sum", "purchase"), ("count", "purchase")),
    "checkout": ratio(("conversion", "purchase"), ("conversion", "cart")),
    "p50": quantile(0.5, "request"),
    "p95": quantile(0.95, "request"),
    "p99": quantile(0.99, "request", lambda each: each["status"] == 200),
    "worth": weighted((1, "sum", "purchase"), (-2, *_FAILURES)),
}


def shop_plan(guardrails=KINDS, ramp=EVEN, extra=""):
    return plan("{" + ", ".join(f"{name}: {{}}" for name in guardrails) + "}", ramp, extra, KINDS_YAML)


def shoppers(count, seed, start=T0, gap=1, prefix="u", **treated):
    """Keywords change how the treatment behaves. Some events come before their unit's exposure."""
    usual = {"fails": 0.05, "latency": 1, "stalls": 0, "buys": 0.5, "price": 1, "delay": 30, "dutch_price": 1}

    def behave(rng, is_treated):
        own, country = usual | treated if is_treated else usual, rng.choice(["NL", "DE", "FR"])
        for _ in range(rng.randint(1, 5)):
            then = own if (delay := rng.randint(-5, 30)) >= 0 else usual
            latency = rng.lognormvariate(5, 0.5) * then["latency"] * (10 if rng.random() < then["stalls"] else 1)
            status = 503 if rng.random() < then["fails"] else 200
            yield "request", delay, {"value": round(latency, 1), "status": status}
        if rng.random() < 0.6:
            yield "cart", 0, {}
            for _ in range(rng.randint(1, 2) if rng.random() < own["buys"] else 0):
                price = rng.lognormvariate(3, 0.6) * own["price"] * (own["dutch_price"] if country == "NL" else 1)
                yield "purchase", rng.randint(0, own["delay"]), {"value": round(price, 2), "country": country}

    rng, events = random.Random(seed), crowd(count, behave, seed, start, gap, prefix)
    more = [{"browser": rng.choice(["chrome", "firefox", "safari"])} if "variant" in each else {} for each in events]
    return [each | own | {"id": index} for index, (each, own) in enumerate(zip(events, more, strict=True))]


def bot(unit, start, count):
    return [event("request", unit, start + n / 1000, value=9000, status=500) for n in range(count)]
