"""What a plan may say about a receiver, and which decisions the receiver then takes."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, HttpUrl

from monitor.secret_place import SecretPlace
from monitor.section import Name, Place

Action = Literal["abort", "hold", "resume", "advance", "complete", "warn"]
Severity = Literal["critical", "error", "warning", "info"]

SEVERITY_OF: dict[str, Severity] = {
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


def severity_of(action: str, cause: str) -> Severity:
    return "critical" if cause == "failed_shutdown" else SEVERITY_OF[action]


class Receiver(SecretPlace):
    kind: Literal["webhook", "alertmanager", "pagerduty", "slack", "grafana"]
    url: HttpUrl | None = None
    replicas: list[HttpUrl] | None = Field(default=None, min_length=1)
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

    def wants(self, action: str, owner: str | None, cause: str = "") -> bool:
        if action not in SEVERITY_OF or (self.is_pager and cause == "manual" and action != "resume"):
            return False  # whoever did it is awake
        severities = self.severities or (_PAGED_BY_DEFAULT if self.is_pager else SEVERITY_OF.values())
        is_listed = self.actions is None or action in self.actions
        return is_listed and severity_of(action, cause) in severities and self.serves(owner)

    def is_owed(self, action: str, owner: str | None, cause: str = "") -> bool:
        """Whether the outbox must bring it the decision, if only because that may end one of its incidents."""
        may_end_one = self.kind != "webhook" and action in ("abort", "advance", "complete") and self.serves(owner)
        return may_end_one or self.wants(action, owner, cause)

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        yield from self._address_problems()
        yield from self.secret_problems(_SECRET_OF[self.kind], is_optional=self.kind == "alertmanager")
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
