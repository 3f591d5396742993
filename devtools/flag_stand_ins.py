"""Local LaunchDarkly and GrowthBook servers that keep flags, and refuse what the real ones are documented to."""

import json
import math
import threading
import time
from collections import Counter
from copy import deepcopy
from urllib.parse import parse_qsl, unquote, urlsplit

from devtools.receiver import Recorder


class Refusal(Exception):
    """Its arguments are a status and a message."""


class FlagServer(Recorder):
    """Has the environment `production`. Its rate limit's window ends only with `next_window`."""

    def __init__(self):
        self.flags = {}  # by key, as the API gives them
        self.may_write = True
        self.needs_approval = False
        self.comments = []  # of the writes that changed something
        self.refusals = []
        self.used = Counter()
        self._lock = threading.Lock()
        super().__init__()

    def in_plan(self):
        return f"{{kind: {self.kind}, url: '{self.origin}', secret_env: FLAG_TOKEN, environment: production}}"

    def next_window(self):
        self.used.clear()

    def respond(self, method, path, headers, body):
        url, limits = urlsplit(path), {}
        segments = [unquote(each) for each in url.path.split("/")[1:]]
        with self._lock:
            try:
                if headers["authorization"] != self.authorization:
                    raise Refusal(401, "Invalid token")
                self.used[route := self.route_of(method)] += 1
                limits = self.limit_headers(max(0, self.limit - self.used[route]))
                if self.used[route] > self.limit:
                    raise Refusal(429, "Too many requests")
                message = json.loads(body or "{}")
                return 200, limits, self.handle(method, segments, dict(parse_qsl(url.query)), headers, message)
            except Refusal as refusal:
                status, text = refusal.args
            except (KeyError, TypeError, ValueError):
                status, text = 400, "Invalid request"
            self.refusals.append(status)
            return status, limits, {"message": f"{text} (from the server)"}


class LaunchDarkly(FlagServer):
    kind = "launchdarkly"
    secret = authorization = "api-hunter2"
    limit = 20  # for each route; the real ones are not published
    window = 10
    has_scheduled_change = False

    def create_flag(self, key, values=(True, False), off=1, **settings):
        variations = [{"_id": f"id-{index}", "value": value} for index, value in enumerate(values)]
        production = {"on": True, "offVariation": off, "fallthrough": {"variation": off}, "rules": [], **settings}
        self.flags[key] = {"variations": variations, "archived": False, "environments": {"production": production}}
        return production

    def route_of(self, method):
        return method

    def limit_headers(self, remaining):
        reset = math.ceil(1000 * (time.time() + self.window))
        return {
            "X-Ratelimit-Route-Limit": self.limit,
            "X-Ratelimit-Route-Remaining": remaining,
            "X-Ratelimit-Reset": reset,
        }

    def handle(self, method, segments, query, headers, message):
        if segments[:-1] != ["api", "v2", "flags", "default"] or segments[-1] not in self.flags:
            raise Refusal(404, "Unknown resource")
        flag = self.flags[segments[-1]]
        if headers["ld-api-version"] != "20240415":
            raise Refusal(400, "Unknown API version")
        if method == "GET":
            return flag
        if (method, headers["content-type"]) != ("PATCH", "application/json; domain-model=launchdarkly.semanticpatch"):
            raise Refusal(400, "Not a semantic patch")
        if not self.may_write:
            raise Refusal(403, "Access denied")
        if self.needs_approval:
            raise Refusal(405, "Approval is required")
        if self.has_scheduled_change and query.get("ignoreConflicts") != "true":
            raise Refusal(400, "Conflicts with a scheduled change")
        environment = flag["environments"][message["environmentKey"]]
        patched = deepcopy(environment)
        for instruction in message["instructions"]:
            self._apply(instruction, patched, [variation["_id"] for variation in flag["variations"]])
        if query.get("dryRun") != "true" and patched != environment:
            environment.update(patched)
            self.comments.append(message.get("comment"))
        return flag

    def _apply(self, instruction, environment, ids):
        if instruction["kind"] in ("turnFlagOn", "turnFlagOff"):
            environment["on"] = instruction["kind"] == "turnFlagOn"
            return
        if instruction["kind"] == "updateRuleVariationOrRollout":
            rule = {each["_id"]: each for each in environment["rules"]}[instruction["ruleId"]]
        else:
            rule = {"updateFallthroughVariationOrRollout": environment["fallthrough"]}[instruction["kind"]]
        weights = {ids.index(identity): weight for identity, weight in instruction["rolloutWeights"].items()}
        if sum(weights.values()) != 100_000 or not all(type(each) is int and each >= 0 for each in weights.values()):
            raise Refusal(400, "Weights must add up to 100000")
        rule.pop("variation", None)
        rule["rollout"] = {
            "variations": [{"variation": index, "weight": weights[index]} for index in sorted(weights)],
            "contextKind": instruction.get("rolloutContextKind", "user"),
            "bucketBy": instruction.get("rolloutBucketBy"),
        }


class GrowthBook(FlagServer):
    kind = "growthbook"
    secret = "secret_admin_hunter2"
    authorization = f"Bearer {secret}"
    limit = 60
    window = 60

    def __init__(self):
        self.drafts = {}  # the rules of each open one, by version
        self._version = 1
        super().__init__()

    def create_flag(self, key, default="false", **rule):
        scope = {"enabled": True, "allEnvironments": False, "environments": ["production"], "condition": ""}
        rule = {"id": "fr_1", "type": "rollout", "value": "true", "coverage": 0, "hashAttribute": "id"} | scope | rule
        environments = {"production": {"enabled": True}}
        self.flags[key] = {"archived": False, "defaultValue": default, "rules": [rule], "environments": environments}
        return self.flags[key]

    def route_of(self, method):
        return "any"

    def limit_headers(self, remaining):
        return {"RateLimit-Limit": self.limit, "RateLimit-Remaining": remaining, "RateLimit-Reset": self.window}

    def handle(self, method, segments, query, headers, message):
        if segments[:3] != ["api", "v2", "features"]:
            raise Refusal(404, "Unknown API endpoint")
        if not (feature := self.flags.get(segments[3])):
            raise Refusal(400, "Could not find a feature with that key")
        if method != "GET" and not self.may_write:
            raise Refusal(403, "You do not have permission to perform this action")
        match method, *segments[4:]:
            case ("GET",):
                return {"feature": feature}
            case "POST", "toggle":
                self._toggle(feature, **message)
                return {"feature": feature}
            case "PUT", "revisions", "new", "rules", rule_id:
                self._draft(feature, rule_id, **message)
                return {"revision": {"version": self._version}}
            case "POST", "revisions", version, "publish":
                self._publish(feature, int(version), **message)
                return {"revision": {"version": int(version)}}
            case "POST", "revisions", version, "discard":
                del self.drafts[int(version)]
                return {"revision": {"version": int(version)}}
        raise Refusal(404, "Unknown API endpoint")

    def _toggle(self, feature, environments, reason=""):
        for name, enabled in environments.items():
            if name not in feature["environments"]:
                raise Refusal(400, f"Unknown environment: '{name}'")
            if feature["environments"][name]["enabled"] != enabled:
                if self.needs_approval:
                    raise Refusal(403, "This feature requires a review before publishing changes")
                feature["environments"][name]["enabled"] = enabled
                self.comments.append(reason)

    def _draft(self, feature, rule_id, rule, revisionTitle="", revisionComment=""):
        if not 0 <= rule.get("coverage", 0) <= 1:
            raise Refusal(400, "Invalid coverage")
        rules = deepcopy(feature["rules"])
        {each["id"]: each for each in rules}[rule_id].update(rule)
        self._version += 1
        self.drafts[self._version] = rules

    def _publish(self, feature, version, comment=""):
        if self.drafts[version] == feature["rules"]:
            raise Refusal(400, "Cannot publish: no changes detected in this revision")
        if self.needs_approval:
            raise Refusal(422, "Publishing is blocked")
        feature["rules"] = self.drafts.pop(version)
        self.comments.append(comment)
