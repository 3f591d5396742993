"""Read a receiver's or flag service's secret from the environment or a file, and refuse one that cannot work."""

import base64
import binascii
import os
import re
from pathlib import Path

from monitor.flags import FlagService
from monitor.receivers import Receiver

MIN_SIGNING_BYTES = 24
_HOW_TO_MAKE_ONE = 'make one with: echo "whsec_$(openssl rand -base64 32)"'
_FORMS = {
    "alertmanager": (rb"[^:\n]+:.+", "user:password"),
    "pagerduty": (rb"[!-~]{32}", "the 32 characters of an Events API v2 integration key"),
    "slack": (rb"https?://[\w.-]+(:\d{1,5})?/[!-~]+", "the URL of an incoming webhook"),
    "grafana": (rb"[!-~]+", "a service account's token"),
    "unleash": (rb"[!-~]+", "a personal or service account's token"),
    "launchdarkly": (rb"[!-~]+", "an API access token"),
    "growthbook": (rb"[!-~]+", "a secret key or personal access token"),
}


class SecretError(Exception):
    pass


def load_secret(name: str, holder: Receiver | FlagService, plan_folder: Path) -> bytes:
    """Empty if it needs none."""
    if not holder.has_secret:
        return b""
    whose = f"{'receiver' if isinstance(holder, Receiver) else 'flag service'} {name}"
    place = holder.secret_env or str(plan_folder / str(holder.secret_file))
    try:
        text = (os.environ[place].encode() if holder.secret_env else Path(place).read_bytes()).strip()
    except (KeyError, OSError, ValueError):
        text = None
    missing = "is not set" if holder.secret_env else "cannot be read"
    if holder.kind == "webhook":
        if text is None:
            raise SecretError(f"{whose}: its secret {place} {missing}; {_HOW_TO_MAKE_ONE}")
        return _signing_key(text, f"{whose}: {place}")
    # The place is not repeated: a key pasted there by mistake cannot be told from a name.
    where = f"{whose}: {'the variable in secret_env' if holder.secret_env else 'the file in secret_file'}"
    pattern, form = _FORMS[holder.kind]
    if text is None or not re.fullmatch(pattern, text):
        raise SecretError(f"{where} {f'{missing}; it ' if text is None else ''}must hold {form}")
    return text


def _signing_key(text: bytes, where: str) -> bytes:
    encoded = text.removeprefix(b"whsec_").rstrip(b"=")
    try:
        key = base64.b64decode(encoded + b"=" * (-len(encoded) % 4), validate=True)
    except binascii.Error:
        key = b""
    if len(key) < MIN_SIGNING_BYTES:
        form = f"whsec_ and at least {MIN_SIGNING_BYTES} bytes in base64"
        raise SecretError(f"{where} must hold {form}; {_HOW_TO_MAKE_ONE}")
    return key
