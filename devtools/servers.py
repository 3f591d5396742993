"""Start a one-node Kafka broker, a Redis server and an Alertmanager on loopback."""

import base64
import os
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from devtools.programs import kafka_classpath, program

BROKER_PROPERTIES = """\
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller_port}
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}
advertised.listeners=PLAINTEXT://127.0.0.1:{port}
controller.listener.names=CONTROLLER
log.dirs={folder}/data
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
"""
ALERTMANAGER_CONFIG = """\
route: {{receiver: on-call, group_by: ['...'], group_wait: 0s, group_interval: 200ms}}
receivers: [{{name: on-call, webhook_configs: [{{url: '{notify}'}}]}}]
"""


@dataclass(frozen=True)
class Server:
    address: str
    process: subprocess.Popen[bytes]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def start_kafka(folder: Path, port: int, detach: bool = False, more: str = "") -> Server:
    """Properties in `more` override the usual ones, and may use the same placeholders."""
    properties = folder / "kafka.properties"
    properties.write_text((BROKER_PROPERTIES + more).format(port=port, controller_port=free_port(), folder=folder))
    java = [program("java"), "-Xmx1g", "-cp", kafka_classpath()]
    cluster = base64.urlsafe_b64encode(uuid.uuid5(uuid.NAMESPACE_DNS, "rampguard").bytes).decode().rstrip("=")
    subprocess.run(
        [*java, "kafka.tools.StorageTool", "format", "-g", f"--cluster-id={cluster}", "-c", properties],
        check=True,
        capture_output=True,
    )
    command = [*java, "kafka.Kafka", str(properties)]
    return Server(f"127.0.0.1:{port}", launch(command, folder / "kafka.log", "Kafka Server started", detach))


def start_redis(folder: Path, port: int, detach: bool = False, more: Sequence[str] = ()) -> Server:
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--dir", str(folder)]
    command += ["--save", "", "--appendonly", "yes", "--rdbcompression", "no", *more]
    process = launch(command, folder / "redis.log", "Ready to accept connections", detach)
    return Server(f"redis://127.0.0.1:{port}", process)


def start_alertmanager(folder: Path, port: int, notify: str) -> Server:
    """Unclustered. It posts its notifications to `notify`."""
    config = folder / "alertmanager.yml"
    config.write_text(ALERTMANAGER_CONFIG.format(notify=notify))
    command = [program("prometheus-alertmanager"), f"--config.file={config}", f"--storage.path={folder}"]
    command += [f"--web.listen-address=127.0.0.1:{port}", "--cluster.listen-address="]
    return Server(f"http://127.0.0.1:{port}", launch(command, folder / "alertmanager.log", "Listening on", False))


@contextmanager
def temporary(start: Callable[[Path, int], Server], port: int = 0) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="rampguard-") as folder:
        server = start(Path(folder), port or free_port())
        try:
            yield server
        finally:
            server.process.kill()
            server.process.wait()


@contextmanager
def address_of(variable: str, start: Callable[[Path, int], Server]) -> Iterator[str]:
    """The server that the environment names, or else a temporary one."""
    if address := os.environ.get(variable):
        yield address
    else:
        with temporary(start) as server:
            yield server.address


def launch(command: list[str], log: Path, ready_line: str, detach: bool, **options) -> subprocess.Popen[bytes]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=detach, **options
        )
    deadline = time.monotonic() + 120
    while ready_line not in log.read_text(errors="replace"):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise RuntimeError(f"{command[0]} did not start:\n{log.read_text(errors='replace')[-3000:]}")
        time.sleep(0.05)
    return process
