"""The `rampguard` command. Each subcommand imports only what it needs, which keeps start-up short."""

import argparse
import gc
import os
import sys
from importlib import import_module
from pathlib import Path

from rampguard.inputs import UsageError

_SERVE_HELP = """\
environment:
  RAMPGUARD_KAFKA    bootstrap servers, comma-separated
  RAMPGUARD_TOPICS   topics that hold the events, comma-separated
  RAMPGUARD_REDIS    Redis URL
  RAMPGUARD_LISTEN   where to answer /metrics and /api/v1/status (default 127.0.0.1:8080)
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
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    # Nothing here multiplies matrices, and idle BLAS threads spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Batches are short-lived and hold no cycles; the default threshold would scan them again and again.
    gc.set_threshold(200_000, 20, 100)
    try:
        code = import_module(f"rampguard.{arguments.command}").run(arguments)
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
