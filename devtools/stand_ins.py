"""Local PagerDuty, Slack and Grafana servers that refuse what the real ones are documented to refuse."""

import json
import re
import time

from devtools.receiver import Recorder


class StandIn(Recorder):
    def __init__(self):
        self.accepted, self.refusals = [], []
        self._accepted_at = []
        super().__init__()

    def answer(self, path, headers, body):
        try:
            status = self.status_for(path, headers, body) if headers["content-type"] == "application/json" else 400
        except (KeyError, TypeError, ValueError):
            status = 400
        if status < 300:
            self.accepted.append(json.loads(body))
            self._accepted_at.append(time.monotonic())
        else:
            self.refusals.append(status)
        return status, {}

    def accepted_within(self, seconds):
        return sum(time.monotonic() - each < seconds for each in self._accepted_at)


class PagerDuty(StandIn):
    secret = "0123456789abcdef" * 2

    def __init__(self):
        self.open = {}  # the trigger of each open alert, by dedup_key
        super().__init__()

    def in_plan(self, more=""):
        return f"{{kind: pagerduty, url: '{self.origin}/v2/enqueue', secret_env: PAGERDUTY_KEY, {more}}}"

    def status_for(self, path, headers, body):
        event = json.loads(body)
        if path != "/v2/enqueue":
            return 404
        if self.accepted_within(60) >= 120:
            return 429
        if len(body) > 512_000 or event["routing_key"] != self.secret or len(event["dedup_key"]) > 255:
            return 400
        if event["event_action"] == "resolve":
            self.open.pop(event["dedup_key"], None)
            return 202
        payload = event["payload"]
        is_whole = payload["source"] and 0 < len(payload["summary"]) <= 1024 and all(x["href"] for x in event["links"])
        is_known = event["event_action"] == "trigger" and payload["severity"] in (
            "critical",
            "error",
            "warning",
            "info",
        )
        if not (is_whole and is_known):
            return 400
        self.open.setdefault(event["dedup_key"], event)
        return 202


class Slack(StandIn):
    path = "/services/T000/B000/hunter2"
    least_gap = 1.0

    @property
    def secret(self):
        return self.origin + self.path

    def in_plan(self, more=""):
        return f"{{kind: slack, secret_env: SLACK_URL, {more}}}"

    def answer(self, path, headers, body):
        status, _ = super().answer(path, headers, body)
        return status, {"Retry-After": "1"} if status == 429 else {}

    def status_for(self, path, headers, body):
        message = json.loads(body)
        if path != self.path:
            return 404
        if self.accepted_within(self.least_gap):
            return 429
        for block in message["blocks"]:
            longest, kinds = {"header": (150, ["plain_text"]), "section": (3000, ["plain_text", "mrkdwn"])}[
                block["type"]
            ]
            if not 0 < len(block["text"]["text"]) <= longest or block["text"]["type"] not in kinds:
                return 400
        return 200 if message["text"] and len(message["blocks"]) <= 50 else 400


class Grafana(StandIn):
    secret = "glsa_hunter2"

    def in_plan(self, more=""):
        return f"{{kind: grafana, url: '{self.origin}/grafana', secret_env: GRAFANA_TOKEN, {more}}}"

    def status_for(self, path, headers, body):
        annotation = json.loads(body)
        if path != "/grafana/api/annotations":
            return 404
        if headers["authorization"] != f"Bearer {self.secret}":
            return 401
        are_milliseconds = all(re.fullmatch(r"\d{13}", repr(annotation[key])) for key in ("time", "timeEnd"))
        tags_length = 1 + sum(len(tag.encode()) + 3 for tag in annotation["tags"])
        return 200 if annotation["text"] and are_milliseconds and tags_length <= 500 else 400
