"""What a plan may say about a receiver, and which decisions the receiver then takes."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, HttpUrl

from monitor.section import Name, Place, Section

Action = Literal["abort", "hold", "resume", "advance", "complete", "warn"]
Severity = Literal["critical", "error", "warning", "info"]

SEVERITY_OF: dict[Action, Severity] = {
    "abort": "critical",
    "hold": "error",
    "resume": "error",
    "warn": "warning",
    "advance": "info",
    "complete": "info",
}
_PAGED_BY_DEFAULT: list[Severity] = ["critical", "error"]
_SECRET_OF = {
    "webhook": "signing secret",
    "alertmanager": "user:password",
    "pagerduty": "integration key",
    "slack": "webhook's URL",
    "grafana": "service account's token",
}


class Receiver(Section):
    kind: Literal["webhook", "alertmanager", "pagerduty", "slack", "grafana"]
    url: HttpUrl | None = None
    replicas: list[HttpUrl] | None = Field(default=None, min_length=1)
    secret_env: Name | None = None
    secret_file: str | None = None
    actions: list[Action] | None = Field(default=None, min_length=1)
    severities: list[Severity] | None = Field(default=None, min_length=1)
    owners: list[Name] | None = Field(default=None, min_length=1)

    @property
    def is_pager(self) -> bool:
        return self.kind in ("alertmanager", "pagerduty")

    @property
    def urls(self) -> list[HttpUrl]:
        return self.replicas or ([self.url] if self.url else [])

    def serves(self, owner: str | None) -> bool:
        return self.owners is None or owner in self.owners

    def wants(self, action: Action, owner: str | None) -> bool:
        severities = self.severities or (_PAGED_BY_DEFAULT if self.is_pager else SEVERITY_OF.values())
        is_listed = self.actions is None or action in self.actions
        return is_listed and SEVERITY_OF[action] in severities and self.serves(owner)

    def is_owed(self, action: Action, owner: str | None) -> bool:
        """Whether the outbox must bring it the decision, if only because that may end one of its incidents."""
        may_end_one = self.kind != "webhook" and action in ("abort", "advance", "complete") and self.serves(owner)
        return may_end_one or self.wants(action, owner)

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        yield from self._address_problems()
        yield from self._secret_problems()
        if self.actions and self.kind != "webhook":
            yield ("actions",), "is for webhooks only; choose with `severities`"
        if self.is_pager and "info" in (self.severities or ()):
            yield ("severities",), "a pager cannot take info, since nothing would resolve the page; use slack for it"

    def _address_problems(self) -> Iterator[tuple[Place, str]]:
        if self.replicas and self.kind != "alertmanager":
            yield ("replicas",), "is for alertmanager only"
        elif self.replicas and self.url:
            yield ("replicas",), "takes the place of `url`; list every replica here"
        elif self.url and self.kind == "slack":
            yield ("url",), "a Slack URL is a secret; keep it where secret_env or secret_file says"
        elif not self.urls and self.kind not in ("slack", "pagerduty"):
            yield ("url",), "is required; add it"
        elif self.kind != "webhook" and any(url.username or url.password for url in self.urls):
            yield (), "has credentials in a URL; keep them where secret_env or secret_file says"

    def _secret_problems(self) -> Iterator[tuple[Place, str]]:
        places = (self.secret_env is not None) + (self.secret_file is not None)
        if places == 2 or (places == 0 and self.kind != "alertmanager"):
            yield (), f"say where the {_SECRET_OF[self.kind]} is with exactly one of secret_env and secret_file"
        elif _looks_secret(self.secret_env):
            yield ("secret_env",), "takes the name of an environment variable, not the secret itself"
        elif _looks_secret(self.secret_file):
            yield ("secret_file",), "takes the path of a file, not the secret itself"


def _looks_secret(place: str | None) -> bool:
    return (place or "").startswith(("whsec_", "glsa_", "http://", "https://"))
