"""A worker's log: JSON lines or text on stderr, with repeats thinned out."""

import json
import logging
import os
import socket
import sys
import textwrap
import threading
from collections import Counter
from collections.abc import Hashable, Mapping
from datetime import UTC, datetime
from typing import Any

from rampguard.inputs import UsageError

REPEATS, WINDOW = 3, 60.0  # like lines that pass in so many seconds
_OWN_PACKAGES = ("alerts", "monitor", "rampguard", "streams")
_LEVELS = ("debug", "info", "warning", "error")
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def _extra(record: logging.LogRecord) -> dict[str, Any]:
    return {str(key): value for key, value in vars(record).items() if key not in _NOT_EXTRA}


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _message(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except (TypeError, ValueError):  # logging would print its complaint past the formatter
        return f"{record.msg} {record.args!r}"


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class JsonFormatter(logging.Formatter):
    def __init__(self, identity: Mapping[str, str]) -> None:
        super().__init__()
        self._identity = identity

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname.lower(), "logger": record.name}
        line |= {"message": _message(record), **self._identity}
        if record.exc_info and record.exc_info[0]:
            line["exception"] = self.formatException(record.exc_info)
        extra = {key: value for key, value in _extra(record).items() if key not in line}
        try:
            return json.dumps(line | extra, default=str, allow_nan=False)
        except (TypeError, ValueError):
            return json.dumps(line | {key: repr(value) for key, value in extra.items()})


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        extra = "".join(f" {key}={value}" for key, value in _extra(record).items())
        lines = [_printable(f"{_time(record)} {record.levelname} {record.name}: {_message(record)}{extra}")]
        if record.exc_info and record.exc_info[0]:
            lines += map(_printable, textwrap.indent(self.formatException(record.exc_info), "    ").split("\n"))
        return "\n".join(lines)


class Thinning(logging.Filter):
    """The next line of a kind that passes says how many were `suppressed`."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._window_end = 0.0
        self._seen: Counter[Hashable] = Counter()
        self._suppressed: dict[Hashable, int] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        # Ours differ in what matters, such as the experiment. A library's differ in ports and ids.
        is_own = record.name.partition(".")[0] in _OWN_PACKAGES
        kind = record.name, record.levelno, _message(record) if is_own else record.lineno
        with self._lock:
            if not self._window_end - WINDOW <= record.created < self._window_end:
                self._suppressed = {each: count - REPEATS for each, count in self._seen.items() if count > REPEATS}
                self._window_end, self._seen = record.created + WINDOW, Counter()
            self._seen[kind] += 1
            if suppressed := self._suppressed.pop(kind, 0):
                record.suppressed = suppressed
            return self._seen[kind] <= REPEATS


def set_up_logging(environment: Mapping[str, str]) -> bool:
    """Returns whether the log is JSON."""
    form = environment.get("RAMPGUARD_LOG_FORMAT", "").strip().lower() or ("text" if sys.stderr.isatty() else "json")
    level = environment.get("RAMPGUARD_LOG_LEVEL", "").strip().lower() or "info"
    if form not in ("json", "text"):
        raise UsageError("RAMPGUARD_LOG_FORMAT must be json or text")
    if level not in _LEVELS:
        raise UsageError(f"RAMPGUARD_LOG_LEVEL must be one of {', '.join(_LEVELS)}")
    name = environment.get("RAMPGUARD_NAME", "").strip() or "rampguard"
    identity = {"deployment": name, "worker": f"{socket.gethostname()}:{os.getpid()}"}
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(identity) if form == "json" else TextFormatter())
    handler.addFilter(Thinning())
    logging.root.addHandler(handler)
    # Libraries never go lower: at debug, aiokafka logs its requests, password and all.
    logging.root.setLevel(logging.ERROR if level == "error" else logging.WARNING)
    for package in _OWN_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
    # aiohttp would log the text of a malformed request, token and all.
    logging.getLogger("aiohttp.server").disabled = True
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: _log_uncaught("rampguard failed", error)
    threading.excepthook = lambda failure: _log_uncaught("a thread failed", failure.exc_value)
    sys.unraisablehook = lambda failure: _log_uncaught("a finaliser failed", failure.exc_value, logging.WARNING)
    return form == "json"


def _log_uncaught(message: str, error: BaseException | None, level: int = logging.CRITICAL) -> None:
    logging.getLogger("rampguard").log(level, "%s: %r", message, error, exc_info=error)
