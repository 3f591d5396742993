"""The worker's log: its formats, what ends up in it, and what is left out."""

import json
import logging
import os
import pty
import subprocess
import sys

import pytest

from rampguard.inputs import UsageError
from rampguard.logs import REPEATS, WINDOW, Thinning, set_up_logging

HOSTILE = 'a\n{"level": "info"}\r\x1b[2J\u2028\udc80'
PROGRAM = f"""
import logging, os, threading, warnings
from rampguard.logs import set_up_logging
set_up_logging(os.environ)
logging.getLogger("streams.x").info("%s", {HOSTILE!r}, extra={{"shard": 3, "level": "forged", "path": os.environ.keys}})
logging.getLogger("streams.x").debug("detail", extra={{"ratio": float("nan")}})
logging.getLogger("aiokafka.conn").debug("a request with a password")
logging.getLogger("faust").error("%d", "not a number")
warnings.warn("outdated")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start(), thread.join()
raise ValueError({HOSTILE!r})
"""


def run(stderr=subprocess.PIPE, **settings):
    environment = os.environ | {f"RAMPGUARD_{key}": value for key, value in settings.items()}
    return subprocess.run([sys.executable, "-c", PROGRAM], env=environment, stderr=stderr, text=True).stderr


def test_off_a_terminal_everything_is_one_json_object_a_line():
    lines = list(map(json.loads, run(NAME="shop", LOG_LEVEL="debug").splitlines()))
    assert [(each["logger"], each["level"]) for each in lines] == [
        ("streams.x", "info"),
        ("streams.x", "debug"),
        ("faust", "error"),
        ("py.warnings", "warning"),
        ("rampguard", "critical"),
        ("rampguard", "critical"),
    ]
    assert (lines[0]["message"], lines[0]["shard"], lines[1]["ratio"]) == (HOSTILE, 3, "nan")
    assert all(each["time"].endswith("Z") and each["deployment"] == "shop" and each["worker"] for each in lines)
    assert "ZeroDivisionError" in lines[4]["exception"]
    assert lines[5]["exception"].startswith("Traceback")


def test_no_text_can_pass_for_a_line_of_the_log():
    text = run(LOG_FORMAT="text")
    assert len([each for each in text.splitlines() if not each.startswith("    ")]) == 5
    assert "\x1b" not in text
    assert " INFO streams.x: a\\n" in text
    assert " shard=3" in text


def test_a_terminal_gets_text():
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "wb"):
        run(terminal, LOG_LEVEL="error")
        assert b"Z ERROR faust: " in shown.readline()


@pytest.mark.parametrize("key", ["RAMPGUARD_LOG_FORMAT", "RAMPGUARD_LOG_LEVEL"])
def test_a_bad_setting_is_named(key):
    with pytest.raises(UsageError, match=key):
        set_up_logging({key: "loud"})


def test_repeats_are_thinned_and_counted_but_no_decision_is_lost():
    def passed(logger, messages, at):
        fields = {"name": logger, "levelno": logging.ERROR, "created": at}
        return list(filter(thinning.filter, (logging.makeLogRecord(fields | {"msg": each}) for each in messages)))

    thinning = Thinning()
    assert len(passed("aiokafka", [f"port {each}" for each in range(100)], 1000)) == REPEATS
    assert len(passed("streams.runtime", ["Redis is away"] * 100, 1001)) == REPEATS
    assert len(passed("streams.decision_log", [f"abort {each}" for each in range(100)], 1002)) == 100
    assert [each.suppressed for each in passed("aiokafka", ["again"], 1000 + WINDOW)] == [100 - REPEATS]
