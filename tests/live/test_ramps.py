"""Whole ramps, with users assigned by real SDKs and events going through Kafka."""

import json
import threading
from contextlib import contextmanager

from openfeature.contrib.provider.flagd import FlagdProvider
from openfeature.contrib.provider.flagd.config import ResolverType
from openfeature.evaluation_context import EvaluationContext

from devtools.deployment import eventually
from monitor.flags import NOT_ENROLLED
from tests.crowd import QUICK, Crowd, said, splits

NAMES = ["harmless", "harmful"]


def plan(service, settle):
    ramps = "".join(f"  {name}: {{ramp: [{splits(1, 5, 25, 50, 100)}]}}\n" for name in NAMES)
    defaults = f"{{flag: {{}}, settle: {settle}, alpha: 0.01, guardrails: {{conversion: {{tolerance: 10%}}}}}}"
    return f"{QUICK}flag_services: {{main: {service}}}\ndefaults: {defaults}\nexperiments:\n{ramps}"


def assert_one_climbs_and_one_goes_off(deployment, worker, assign):
    def has_ended(status):
        return all(each["state"] in ("completed", "aborted", "held") for each in status["experiments"].values())

    def variants(name):
        return {assign(name, f"probe{n}") for n in range(500)}

    with Crowd(deployment, deployment.topics[0], NAMES, assign, {("harmful", "treatment"): 0.3}, 1000):
        status = worker.status_when(has_ended, timeout=300)
    assert said(status, "harmless") == [("advance", "gate")] * 4 + [("complete", "schedule")]
    assert said(status, "harmful")[-1] == ("abort", "guardrail")
    # Harm that shows while the flag settles holds first.
    assert set(said(status, "harmful")[:-1]) <= {("advance", "gate"), ("hold", "guardrail")}
    assert status["experiments"]["harmful"]["stage"] <= 1
    eventually(lambda: variants("harmless") == {"treatment"} and "treatment" not in variants("harmful"), timeout=30)
    assert said(worker.status(), "harmful") == said(status, "harmful")
    assert "Traceback" not in worker.log()


def test_with_unleash(deployment, unleash, unleash_sdk):
    def assign(name, user):
        return "treatment" if unleash_sdk.is_enabled(name, {"userId": user}) else "control"

    for name in NAMES:
        unleash.create_flag(name, 1)
    eventually(lambda: all(any(assign(name, f"u{n}") == "treatment" for n in range(2000)) for name in NAMES))
    deployment.add_topic("events", 3)
    deployment.environment["UNLEASH_TOKEN"] = unleash.secret
    worker = deployment.serve(plan(unleash.in_plan(), settle="5s"))
    worker.status_after(0)
    assert_one_climbs_and_one_goes_off(deployment, worker, assign)


@contextmanager
def flagd_provider(worker, file):
    """The provider evaluates in process. A thread stands in for the daemon's HTTP sync."""

    def fetch():
        definition = json.dumps(json.loads(worker.get("/api/v1/flagd")))
        if not file.exists() or file.read_text() != definition:
            file.with_suffix(".new").write_text(definition)
            file.with_suffix(".new").replace(file)

    def keep_fetching():
        while not stopping.wait(0.5):
            fetch()

    fetch()
    stopping, thread = threading.Event(), threading.Thread(target=keep_fetching)
    provider = FlagdProvider(resolver_type=ResolverType.FILE, offline_flag_source_path=str(file), deadline_ms=500)
    provider.initialize(EvaluationContext())
    thread.start()
    try:
        yield provider
    finally:
        stopping.set()
        thread.join()
        provider.shutdown()


def test_with_flagd(deployment, tmp_path):
    deployment.add_topic("events", 3)
    worker = deployment.serve(plan("{kind: flagd}", settle="3s"))
    worker.status_after(0)
    with flagd_provider(worker, tmp_path / "flags.json") as provider:

        def assign(name, user):
            variant = provider.resolve_string_details(name, "the app's default", EvaluationContext(user)).variant
            return None if variant == NOT_ENROLLED else variant

        assert_one_climbs_and_one_goes_off(deployment, worker, assign)
