"""The settings for logging in to Kafka and Redis. No error repeats a value, since any may be a misplaced secret."""

import re
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from redis.asyncio.connection import parse_url

from rampguard.inputs import UsageError
from streams.connection import MECHANISMS, PROTOCOLS, Login, Security
from streams.redis_client import RedisAddress

_SECURITY_WORDS = ("SSL_", "TLS", "SASL_", "SECURITY_", "SENTINEL", "USER", "PASS")
_REDIS_URL = re.compile(r"(redis|rediss|unix|redis\+sentinel|rediss\+sentinel)://")
# Part of such a password would be taken for the address, and shown in errors.
_PASSWORD_CUT_SHORT = re.compile(r"redis[a-z+]*://[^?]*[/#][^?]*@")
_SENTINEL_PATH = re.compile(r"/([^/]+)(?:/(\d+))?/?")


class _Variables:
    """Those with one prefix. It remembers which were read, so that none is silently ignored."""

    def __init__(self, environment: Mapping[str, str], prefix: str) -> None:
        self.prefix = prefix
        self._given = {key.removeprefix(prefix): value for key, value in environment.items() if key.startswith(prefix)}
        self._read: set[str] = set()

    def text(self, key: str) -> str:
        self._read.add(key)
        return self._given.get(key, "").strip()

    def choice(self, key: str, choices: Sequence[str], default: str = "") -> str:
        if (value := self.text(key).upper() or default) not in choices:
            raise UsageError(f"{self.prefix}{key} must be one of {', '.join(choices)}")
        return value

    def secret(self, key: str) -> str:
        """From the variable or the file that `key`_FILE names. Spaces may be part of it."""
        self._read.add(key)
        value, path = self._given.get(key, ""), self.text(f"{key}_FILE")
        if value and path:
            raise UsageError(f"{self.prefix}{key} and {self.prefix}{key}_FILE are both set; keep one")
        try:
            value = (Path(path).read_text("utf-8-sig") if path else value).rstrip("\r\n")
            value.encode()
        except (OSError, ValueError):
            form = "_FILE must be the path of a readable text file" if path else " must be text in UTF-8"
            raise UsageError(f"{self.prefix}{key}{form}") from None
        return value

    def refuse_unread(self, why: str) -> None:
        # Kubernetes sets others, such as RAMPGUARD_KAFKA_PORT, for a service of that name.
        for key in sorted(self._given.keys() - self._read):
            if key.startswith(_SECURITY_WORDS) and self._given[key].strip():
                raise UsageError(f"{self.prefix}{key} is unknown, or has no use {why}; docs/security.md has the list")


class _Tls:
    """The files are tried here, so that a bad one is named before anything connects."""

    def __init__(self, variables: _Variables) -> None:
        names = ("SSL_CA_LOCATION", "SSL_CERTIFICATE_LOCATION", "SSL_KEY_LOCATION")
        self._ca, self._certificate, self._key = (variables.text(each) or None for each in names)
        # Never None, or OpenSSL would ask the terminal for it.
        self._password, prefix = variables.secret("SSL_KEY_PASSWORD"), variables.prefix
        try:
            self.context = ssl.create_default_context(cafile=self._ca)
        except (OSError, ValueError):
            raise UsageError(f"{prefix}SSL_CA_LOCATION must be the path of a readable PEM file") from None
        if self._certificate or self._key:
            try:
                self.context.load_cert_chain(self._certificate or "", self._key, self._password)
            except (OSError, ValueError):
                raise UsageError(
                    f"{prefix}SSL_CERTIFICATE_LOCATION and {prefix}SSL_KEY_LOCATION must be the paths of a certificate "
                    f"and its key in PEM; an encrypted key needs the right {prefix}SSL_KEY_PASSWORD"
                ) from None

    def for_redis(self) -> dict[str, Any]:
        files = {"ssl_ca_certs": self._ca, "ssl_certfile": self._certificate, "ssl_keyfile": self._key}
        return files | {"ssl_password": self._password, "ssl_cert_reqs": "required", "ssl_check_hostname": True}


def kafka_security(environment: Mapping[str, str]) -> Security:
    variables = _Variables(environment, "RAMPGUARD_KAFKA_")
    protocol, login = variables.choice("SECURITY_PROTOCOL", PROTOCOLS, "PLAINTEXT"), None
    if protocol.startswith("SASL"):
        mechanism = variables.choice("SASL_MECHANISM", MECHANISMS)
        login = Login(mechanism, variables.text("SASL_USERNAME"), variables.secret("SASL_PASSWORD"))
    tls = _Tls(variables).context if protocol.endswith("SSL") else None
    variables.refuse_unread(f"while RAMPGUARD_KAFKA_SECURITY_PROTOCOL is {protocol}")
    if login and not (login.username and login.password):
        raise UsageError(
            f"RAMPGUARD_KAFKA_SASL_{'PASSWORD' if login.username else 'USERNAME'} is needed for {protocol}"
        )
    return Security(tls, login)


def redis_address(url: str, environment: Mapping[str, str]) -> RedisAddress:
    variables = _Variables(environment, "RAMPGUARD_REDIS_")
    unusable = UsageError("RAMPGUARD_REDIS must be a URL like redis://localhost:6379")
    if not (start := _REDIS_URL.match(url)):
        raise unusable
    if _PASSWORD_CUT_SHORT.match(url):
        raise UsageError("RAMPGUARD_REDIS has a / or # before its @; percent-encode the password")
    # Others could switch verification off, or repeat a command that was carried out.
    if parse_qs(url.partition("?")[2], keep_blank_values=True).keys() - {"db"}:
        raise UsageError("RAMPGUARD_REDIS takes no option after a ? but db; percent-encode the password")
    scheme = start[1]
    tls = _Tls(variables).for_redis() if scheme.startswith("rediss") else {}
    try:
        address = _through_sentinel(url, tls, variables) if "+" in scheme else RedisAddress({**parse_url(url), **tls})
    except ValueError:
        raise unusable from None
    for key, value in _login(variables, "").items():
        if address.options.setdefault(key, value) != value:
            raise UsageError(f"RAMPGUARD_REDIS and RAMPGUARD_REDIS_{key.upper()} differ; keep one")
    variables.refuse_unread(f"with a {scheme}:// URL")
    return address


def _login(variables: _Variables, whose: str) -> dict[str, str]:
    given = {"username": variables.text(f"{whose}USERNAME"), "password": variables.secret(f"{whose}PASSWORD")}
    return {key: value for key, value in given.items() if value}


def _through_sentinel(url: str, tls: dict[str, Any], variables: _Variables) -> RedisAddress:
    authority, slash, rest = url.partition("://")[2].partition("/")
    login, _, hosts = authority.rpartition("@")
    path, sentinels = _SENTINEL_PATH.fullmatch(slash + rest), [urlsplit(f"//{each}") for each in hosts.split(",")]
    if not path or "?" in rest or not all(each.hostname for each in sentinels):
        raise UsageError("RAMPGUARD_REDIS must look like redis+sentinel://HOST:PORT,HOST:PORT/MASTER[/DB]")
    username, _, password = map(unquote, login.partition(":"))
    given = {"username": username, "password": password, "db": int(path[2] or 0)}
    shared = tls | {"ssl": bool(tls)}
    return RedisAddress(
        options=shared | {key: value for key, value in given.items() if value},
        sentinel_options=shared | _login(variables, "SENTINEL_"),
        sentinels=[(str(each.hostname), each.port or 26379) for each in sentinels],
        master=unquote(path[1]),
    )
