"""The `rampguard` command. Each subcommand imports only what it needs, which keeps start-up short."""

import argparse
import gc
import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from rampguard import signals
from rampguard.inputs import UsageError

_SERVE_HELP = """\
environment:
  RAMPGUARD_KAFKA    bootstrap servers, comma-separated
  RAMPGUARD_TOPICS   topics that hold the events, comma-separated
  RAMPGUARD_REDIS    Redis URL
  RAMPGUARD_LISTEN   where to answer /metrics and the API (default 127.0.0.1:8080)
  RAMPGUARD_TOKEN    the token that changes need; off loopback, reads need it too

docs/running.md lists the rest, and docs/security.md those for TLS, SASL and Sentinel.
"""
_REMOTE_HELP = """\
environment:
  RAMPGUARD_URL      any worker (default: from RAMPGUARD_LISTEN, or http://127.0.0.1:8080)
  RAMPGUARD_TOKEN    one of that worker's tokens
"""


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"rampguard {import_module('importlib.metadata').version('rampguard')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rampguard", description="Watch A/B experiments and abort harmful ones.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        layout = argparse.RawDescriptionHelpFormatter
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, formatter_class=layout)

    command("demo", "watch three simulated experiments, with no servers")
    check = command("check", "validate a plan and show what it will do")
    replay = command("replay", "judge recorded events as the service would have")
    serve = command("serve", "watch Kafka topics and send decisions", _SERVE_HELP)
    for each in (check, replay, serve):
        each.add_argument("plan", type=Path, metavar="PLAN", help="the plan, in YAML")
    check.add_argument("--live", action="store_true", help="also try each flag's credentials, permissions and shape")
    replay.add_argument("files", type=Path, metavar="FILE", nargs="+", help="JSON Lines or CSV, plain or .gz")
    replay.add_argument("--json", action="store_true", help="print the status document")
    replay.add_argument("--rejects", type=Path, metavar="OUT", help="write malformed events here, with reasons")
    _add_remote_commands(lambda name, summary: command(name, summary, _REMOTE_HELP))
    return parser


def _add_remote_commands(command: Callable[[str, str], argparse.ArgumentParser]) -> None:
    status = command("status", "show each experiment, and what its ramp waits for")
    approve = command("approve", "let the next stage start")
    hold = command("hold", "stop a ramp where it is; harm still aborts")
    resume = command("resume", "lift holds")
    abort = command("abort", "switch a treatment off")
    restart = command("restart", "forget the aborts and the evidence, and switch the flag on")
    split = command("split", "set or report the split")
    add = command("add", "watch an experiment that the plan's file lacks")
    retire = command("retire", "stop watching an experiment, and leave its flag as it is")
    reload = command("reload", "make a worker read its plan again")
    audit = command("audit", "list the decisions and commands, oldest first")
    for each in (status, audit):
        each.add_argument("name", metavar="NAME", nargs="?", help="only this experiment")
        each.add_argument("--json", action="store_true", help="print JSON")
        each.set_defaults(module="remote")
    for each in (approve, hold, resume, abort, restart, split, add, retire, reload):
        if each is not reload:
            each.add_argument("name", metavar="NAME", help="the experiment")
        each.add_argument("--note", metavar="TEXT", help="why, for the audit log and the pages")
        each.set_defaults(module="remote")
    for each in (abort, restart, split):
        each.add_argument("--wait", type=_number, default=10, metavar="SECONDS", help="for the flag (default 10)")
    approve.add_argument("--force", action="store_true", help="also past an undecided gate, its hold and the hours")
    approve.add_argument("--stage", type=int, metavar="N", help="refuse unless this is the next stage")
    resume.add_argument("--cause", help="only the holds with this cause")
    resume.add_argument("--for", metavar="DURATION", help="how long their evidence cannot hold again (default 1d)")
    abort.add_argument("--variant", metavar="V", help="only this treatment")
    restart.add_argument("--stage", type=int, metavar="N", help="where to begin (default 0)")
    split.add_argument("shares", type=_share, nargs="*", metavar="VARIANT=PERCENT", help="as in treatment=25")
    split.add_argument("--stage", type=int, metavar="N", help="take this stage's split")
    split.add_argument("--since", metavar="TIME", help="when it changed, as in 2027-01-05T09:00:00Z")
    add.add_argument("file", type=Path, metavar="FILE", help="what a plan would have under the name, as YAML or JSON")


def _number(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")


def _share(text: str) -> tuple[str, float]:
    variant, _, percent = text.rpartition("=")
    if not variant:
        raise argparse.ArgumentTypeError(f"{text!r} must look like treatment=25")
    return variant, _number(percent.removesuffix("%"))


def _imported(name: str) -> Any:
    """Importing makes many objects and no garbage, so the collector need not look at them, then or later."""
    gc.disable()
    module = import_module(name)
    gc.freeze()
    gc.enable()
    return module


def main() -> None:
    arguments = _parser().parse_args()
    if arguments.command == "serve":
        signals.while_starting()  # before the imports, which take seconds
    # Nothing here multiplies matrices, and idle BLAS threads spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Batches are short-lived and hold no cycles; the default threshold would scan them again and again.
    gc.set_threshold(200_000, 20, 100)
    try:
        code = _imported(f"rampguard.{getattr(arguments, 'module', arguments.command)}").run(arguments)
        sys.stdout.flush()
    except UsageError as error:
        print(error, file=sys.stderr)
        code = 2
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141
    gc.freeze()  # spares the exit a collection over numba's many objects
    sys.exit(code)
