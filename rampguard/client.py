"""The API, as the commands call it. `http.client` starts fast, and neither follows redirects nor uses a proxy."""

import getpass
import http.client
import json
from collections.abc import Mapping
from contextlib import closing
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from rampguard.inputs import UsageError
from rampguard.tokens import own_secret

DEFAULT_LISTEN = "127.0.0.1:8080"
USER_HEADER = "Rampguard-User"
_TIMEOUT = 30  # seconds


class Failed(Exception):
    """The worker refused, or did not answer: exit code 1."""


def worker_url(environment: Mapping[str, str]) -> str:
    host, _, port = (environment.get("RAMPGUARD_LISTEN", "").strip() or DEFAULT_LISTEN).rpartition(":")
    host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    return environment.get("RAMPGUARD_URL", "").strip() or f"http://{host}:{port}"


def experiment_path(name: str) -> str:
    return f"experiments/{quote(name, safe='')}"


class Client:
    def __init__(self, environment: Mapping[str, str]) -> None:
        try:
            self._url = url = urlsplit(worker_url(environment))
            is_usable = url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.netloc
        except ValueError:
            is_usable = False
        if not is_usable:
            raise UsageError(f"RAMPGUARD_URL must look like http://{DEFAULT_LISTEN}")
        secret = own_secret(environment)
        self._headers = {USER_HEADER: _user()} | ({"Authorization": f"Bearer {secret}"} if secret else {})

    def get(self, path: str, **query: object) -> Any:
        return self._call("GET", path, query)

    def post(self, path: str, body: Mapping[str, object]) -> Any:
        return self._call("POST", path, {}, json.dumps(body).encode())

    def put(self, path: str, body: bytes, content_type: str, **query: object) -> Any:
        return self._call("PUT", path, query, body, content_type)

    def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        body: bytes | None = None,
        content_type: str = "application/json",
    ) -> Any:
        url, given = self._url, urlencode({key: value for key, value in query.items() if value is not None})
        target = f"{url.path.rstrip('/')}/api/v1/{path}{'?' * bool(given)}{given}"
        connect = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(connect(url.netloc, timeout=_TIMEOUT)) as connection:
                connection.request(method, target, body, self._headers | {"Content-Type": content_type})
                response = connection.getresponse()
                status, text = response.status, response.read()
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            why = getattr(error, "strerror", None) or type(error).__name__
            raise Failed(f"No answer from {url.netloc} ({why}). Is RAMPGUARD_URL that of a running worker?") from None
        try:
            answer = json.loads(text)
        except ValueError:
            answer = None
        if status == 200 and isinstance(answer, dict):
            return answer
        if status >= 400 and isinstance(answer, dict) and "error" in answer:
            raise Failed(f"{'Refused' if status < 500 else 'Failed'}: {answer['error']}")
        what = "a redirect, which is not followed" if 300 <= status < 400 else "not as rampguard would"
        raise Failed(f"{url.netloc} answered {status}, {what}. Check RAMPGUARD_URL.")


def _user() -> str:
    try:
        return quote(getpass.getuser(), errors="replace")
    except (KeyError, OSError):  # a container's user may have no name
        return ""
