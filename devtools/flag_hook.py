"""A flag webhook on loopback that keeps flags, and can be made to fail.

Script it with `flags`, `refuses`, `ignores` and `reports_state`, or a Recorder's `answers` and `answering`.
"""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field

from devtools.receiver import SECRET, Recorder, is_signed


@dataclass
class HookedFlag:
    on: bool = True
    split: dict[str, float] = field(default_factory=lambda: {"control": 100})


class FlagHook(Recorder):
    secret = SECRET

    def __init__(self):
        self.flags = defaultdict(HookedFlag)  # by key
        self.refuses = {}  # a status for every such command, as in {"switch_off": 503}
        self.ignores = set()  # commands that it confirms and does not carry out
        self.reports_state = True
        self.commands = []  # (command, data) of each one confirmed, without the reads
        super().__init__()

    def in_plan(self):
        return f"{{kind: webhook, url: '{self.url}', secret_env: HOOK_SECRET}}"

    def answer(self, path, headers, body):
        if not is_signed(headers, body, time.time()) or "." in headers["webhook-id"]:
            return 401, {}
        message = json.loads(body)
        command, data = message["type"].removeprefix("flag."), message["data"]
        if command in self.refuses:
            return self.refuses[command], {}
        flag = self.flags[data["key"]]
        if command == "read":
            return (200, {}, vars(flag)) if self.reports_state else (204, {})
        if command not in self.ignores:
            if command == "set_split":
                flag.split = data["split"]
            else:
                flag.on = {"switch_on": True, "switch_off": False}[command]
        self.commands.append((command, data))
        return 204, {}
