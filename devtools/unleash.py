"""Start a real Unleash server on PostgreSQL, both on loopback, and set up flags in it."""

import json
import os
import pwd
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from devtools.programs import program, unleash_script
from devtools.servers import Server, launch, temporary

ADMIN_TOKEN = "*:*.rampguard-tests-admin"
SDK_TOKEN = "default:production.rampguard-tests-sdk"


def start_postgres(folder: Path, port: int) -> Server:
    options = {"cwd": folder}
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root
        nobody = pwd.getpwnam("nobody")
        os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    postgres = Path(program("postgres")).resolve()
    create = [postgres.with_name("initdb"), "--username=unleash", "--auth=trust", "--no-sync", "--no-locale", "-EUTF8"]
    subprocess.run([*create, "data"], check=True, capture_output=True, **options)
    command = [str(postgres), "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
    process = launch(command, folder / "postgres.log", "ready to accept connections", False, **options)
    return Server(f"postgres://unleash@127.0.0.1:{port}/postgres", process)


def start_unleash(folder: Path, port: int, database: str) -> Server:
    address = f"http://127.0.0.1:{port}"
    settings = {
        "DATABASE_URL": database,
        "DATABASE_SSL": "false",
        "HTTP_HOST": "127.0.0.1",
        "HTTP_PORT": str(port),
        "UNLEASH_URL": address,
        "CHECK_VERSION": "false",
        "SEND_TELEMETRY": "false",
        "INIT_ADMIN_API_TOKENS": ADMIN_TOKEN,
        "INIT_BACKEND_API_TOKENS": SDK_TOKEN,
        "LOG_LEVEL": "info",
    }
    command = [program("node"), str(unleash_script())]
    return Server(
        address, launch(command, folder / "unleash.log", "Unleash has started", False, env=settings, cwd=folder)
    )


class Unleash:
    """The admin API, for the project `default` and the environment `production`."""

    secret = ADMIN_TOKEN

    def __init__(self, address: str) -> None:
        self.address = address

    def in_plan(self) -> str:
        return f"{{kind: unleash, url: '{self.address}', secret_env: UNLEASH_TOKEN, environment: production}}"

    def call(self, method: str, path: str, document: object = None):
        headers = {"authorization": ADMIN_TOKEN, "content-type": "application/json"}
        body = None if document is None else json.dumps(document).encode()
        request = Request(f"{self.address}/api/admin/{path}", body, headers, method=method)
        with build_opener(ProxyHandler({})).open(request, timeout=30) as answer:
            return json.loads(answer.read() or "null")

    def change(self, key: str, action: str, document: object = None, method: str = "POST"):
        """As a person would. `action` is `on`, `off`, `strategies` or `strategies/ID`."""
        return self.call(method, f"projects/default/features/{key}/environments/production/{action}", document)

    def create_flag(self, key: str, rollout: int = 0, variants=(), is_on: bool = True, **more) -> str:
        """With one gradual rollout, whose id is returned. Its variants have equal weights."""
        self.call("POST", "projects/default/features", {"name": key})
        strategy = self.add_strategy(key, rollout, variants, **more)
        if is_on:
            self.change(key, "on")
        return strategy

    def add_strategy(self, key: str, rollout: int, variants=(), **more) -> str:
        strategy = {
            "name": "flexibleRollout",
            "parameters": {"rollout": str(rollout), "stickiness": "userId", "groupId": key},
            "variants": [
                {"name": name, "weight": 0, "weightType": "variable", "stickiness": "userId"} for name in variants
            ],
        }
        return self.change(key, "strategies", strategy | more)["id"]


@contextmanager
def temporary_unleash() -> Iterator[Unleash]:
    with temporary(start_postgres) as postgres:
        try:
            with temporary(partial(start_unleash, database=postgres.address)) as server:
                yield Unleash(server.address)
        finally:
            # Killed outright, it would leave its shared memory behind.
            postgres.process.send_signal(signal.SIGQUIT)
            postgres.process.wait()
