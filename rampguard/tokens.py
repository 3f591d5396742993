"""Who may use the API: bearer tokens from the environment or a file. Only their digests are kept."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from rampguard.inputs import UsageError

HOW_TO_SET_ONE = 'give `rampguard serve` one with: export RAMPGUARD_TOKEN="$(openssl rand -hex 24)"'
_SECRET = re.compile(r"[A-Za-z0-9._~+/=-]{16,512}")
_SECRET_IN_WORDS = "16 to 512 letters, digits or any of . _ ~ + / = -"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")


class Role(IntEnum):
    """Each may do what those before it may."""

    READ = 1
    GATE = 2
    WRITE = 3


@dataclass(frozen=True)
class Token:
    name: str
    role: Role
    digest: bytes = field(repr=False)


@dataclass(frozen=True)
class Access:
    tokens: list[Token]
    is_loopback: bool

    def find(self, secret: str) -> Token | None:
        digest = _digest(secret)
        return next(iter([each for each in self.tokens if hmac.compare_digest(each.digest, digest)]), None)


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def own_secret(environment: Mapping[str, str]) -> str:
    """RAMPGUARD_TOKEN, or empty."""
    secret = environment.get("RAMPGUARD_TOKEN", "").strip()
    if secret and not _SECRET.fullmatch(secret):
        raise UsageError(f"RAMPGUARD_TOKEN must be {_SECRET_IN_WORDS}")
    return secret


def read_access(environment: Mapping[str, str], host: str) -> Access:
    tokens = [Token("token", Role.WRITE, _digest(secret))] if (secret := own_secret(environment)) else []
    tokens += _named_tokens(environment.get("RAMPGUARD_TOKENS", ""), "RAMPGUARD_TOKENS")
    if path := environment.get("RAMPGUARD_TOKENS_FILE", "").strip():
        try:
            tokens += _named_tokens(Path(path).read_text("utf-8-sig"), "RAMPGUARD_TOKENS_FILE")
        except (OSError, ValueError):
            raise UsageError("RAMPGUARD_TOKENS_FILE must be the path of a readable text file") from None
    if len({each.digest for each in tokens}) < len(set(tokens)):
        raise UsageError("Two tokens have the same secret, so their names and roles cannot be told apart")
    if not tokens and not is_loopback(host):
        raise UsageError(f"RAMPGUARD_LISTEN is not a loopback address, so a token is required; {HOW_TO_SET_ONE}")
    return Access(tokens, is_loopback(host))


def _named_tokens(text: str, source: str) -> Iterator[Token]:
    """An error repeats no part of an entry, since any part may be a misplaced secret."""
    entries = (entry.strip() for line in text.splitlines() for entry in line.partition("#")[0].split(","))
    for number, entry in enumerate(filter(None, entries), 1):
        name, _, rest = entry.partition(":")
        secret, has_role, role = rest.partition(":")
        role = role.upper() if has_role else "WRITE"
        if not _NAME.fullmatch(name) or not _SECRET.fullmatch(secret) or role not in Role.__members__:
            forms = "name:secret, name:secret:gate or name:secret:read"
            raise UsageError(f"{source}: entry {number} must be {forms}, with a secret of {_SECRET_IN_WORDS}")
        if name.lower() == "rampguard":
            raise UsageError(f"{source}: entry {number} needs another name; rampguard signs its own decisions so")
        yield Token(name, Role[role], _digest(secret))


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
