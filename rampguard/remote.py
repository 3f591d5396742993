"""The commands that talk to a running worker. They import only the standard library, so that they start at once."""

import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from rampguard.client import Client, Failed, experiment_path
from rampguard.inputs import UsageError, read_source
from rampguard.terminal import plain

_BODY_KEYS = ("note", "force", "stage", "cause", "for", "variant", "since")
_FLAG_TROUBLE = ("failed_shutdown", "flag_failed", "flag_changed")
_POLL_INTERVAL = 0.1  # seconds


def run(arguments: Namespace) -> int:
    client = Client(os.environ)
    try:
        " ".join(sys.argv[1:]).encode()
    except UnicodeEncodeError:
        raise UsageError("The arguments must be valid UTF-8") from None
    perform = {"status": _status, "audit": _audit, "add": _add, "reload": _reload}.get(arguments.command, _command)
    try:
        perform(client, arguments)
    except Failed as failure:
        print("\n".join(map(plain, str(failure).split("\n"))), file=sys.stderr)
        return 1
    return 0


def _say(line: str) -> None:
    print(plain(line), flush=True)


def _status(client: Client, arguments: Namespace) -> None:
    name = arguments.name
    status = client.get(experiment_path(name) if name else "status")
    if arguments.json:
        return print(json.dumps(status, indent=2))
    for each, experiment in ({name: status} if name else status["experiments"]).items():
        _show(each, experiment, in_full=bool(name))
    if not name:
        data = status["data"]
        _say(f"{status['events']['read']:,} events read. Data: {data['state']}. {data['detail']}".strip())
        if refused := status["plan"]["refused"]:
            for line in ("The plan's file is refused, and the old plan stays in force:", *refused.split("\n")):
                _say(line)


def _show(name: str, experiment: dict[str, Any], in_full: bool = False) -> None:
    ramp, units = experiment["ramp"], experiment["units"]
    arms = ", ".join(f"{arm} {share:g}% ({units.get(arm, 0):,} units)" for arm, share in experiment["split"].items())
    observing = ", only observed" if ramp["mode"] == "observe" else ""
    _say(f"{name}: {experiment['state']}{observing}, stage {experiment['stage']}: {arms}")
    _say(f"  waits for {ramp['waits_for'] or 'nothing'}: {ramp['reason']}")
    for label in ("holds", "aborted_variants"):
        if ramp[label]:
            _say(f"  {label.replace('_', ' ')}: {', '.join(ramp[label])}")
    for metric, by_arm in experiment["metrics"].items() if in_full else ():
        for arm, values in by_arm.items():
            if values.get("lift") is not None:
                interval = " ({:+.1%} to {:+.1%})".format(*values["interval"]) if values["interval"] else ""
                _say(f"  {metric} in {arm}: {values['lift']:+.1%}{interval}")


def _audit(client: Client, arguments: Namespace) -> None:
    for entry in _entries(client, arguments.name, after=0):
        if arguments.json:
            print(json.dumps(entry))
        else:
            when, what = entry["ts"][:19].replace("T", " "), entry["experiment"] or "the plan"
            _say(f"{when}Z  {what}  {entry['action']} by {entry['author']}: {entry['reason']}")


def _entries(client: Client, name: str | None, after: int | None) -> Iterator[dict[str, Any]]:
    while after is not None:
        page = client.get("audit", experiment=name, after=after, limit=1000)
        yield from page["entries"]
        after = page["next"]


def _add(client: Client, arguments: Namespace) -> None:
    content_type = "application/json" if arguments.file.suffix == ".json" else "application/yaml"
    _report(client.put(experiment_path(arguments.name), read_source(arguments.file), content_type, note=arguments.note))


def _reload(client: Client, arguments: Namespace) -> None:
    decisions = client.post("reload", _body(arguments))["decisions"]
    for each in decisions:
        _say(f"{each['experiment']}: {each['reason']}" if each["experiment"] else each["reason"])
    if not decisions:
        _say("The plan's file is in force, and has no edit that is not recorded yet.")


def _command(client: Client, arguments: Namespace) -> None:
    name, command = arguments.name, arguments.command
    outcome = client.post(f"{experiment_path(name)}/{command}", _body(arguments))
    _report(outcome)
    if "wait" in arguments and outcome["flag_pending_after"] is not None:
        _await_flag(client, name, outcome["flag_pending_after"], arguments.wait, is_abort=command == "abort")
    elif command == "abort" and not outcome["moves_flag"]:
        _say("rampguard moves no flag for it, so the treatment stays on until something else switches it off.")


def _body(arguments: Namespace) -> dict[str, object]:
    body = {key: value for key in _BODY_KEYS if (value := getattr(arguments, key, None)) is not None}
    if arguments.command == "split" and bool(arguments.shares) == ("stage" in body):
        raise UsageError("Give either a split, as in control=75 treatment=25, or --stage")
    if shares := getattr(arguments, "shares", None):
        body["split"] = dict(shares)
        if len(dict(shares)) < len(shares):
            raise UsageError("Give each variant once")
    return body


def _report(outcome: dict[str, Any]) -> None:
    for reason in [each["reason"] for each in outcome["decisions"]] or ["Nothing had to change."]:
        _say(reason)


def _await_flag(client: Client, name: str, after: int, seconds: float, is_abort: bool) -> None:
    deadline = time.monotonic() + seconds
    while True:
        for entry in _entries(client, name, after):
            after, action, cause = entry["seq"], entry["action"], entry["cause"]
            if (action == "confirm" and is_abort) or (action == "advance" and is_abort == (cause == "dropped_arm")):
                return _say(f"Confirmed. {entry['reason']}")
            is_overtaken = action in ("withdraw", "request") or (action == "abort" and not is_abort)
            if is_overtaken or (action == "hold" and cause in _FLAG_TROUBLE):
                raise Failed(f"The flag has not followed. {entry['reason']}")
        if time.monotonic() >= deadline:
            raise Failed(f"The flag has not confirmed within {seconds:g} s. rampguard keeps trying; check the flag.")
        time.sleep(_POLL_INTERVAL)
