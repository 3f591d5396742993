"""A Kafka broker and a Redis of the run's own, which can be stopped and started again on their data."""

import signal
import subprocess
from pathlib import Path

from redis import Redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from devtools.programs import program
from devtools.servers import free_port, launch, start_kafka


class _Server:
    process: subprocess.Popen[bytes]

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.process.send_signal(how)
        self.process.wait()

    def close(self) -> None:
        self.stop()


class OwnKafka(_Server):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        server = start_kafka(folder, free_port())
        self.address, self.process = server.address, server.process

    def start(self) -> None:
        self.process = launch(self.process.args, self._folder / "kafka.log", "Kafka Server started", False)


class OwnRedis(_Server):
    """It saves only when told to, so that a crash really loses what was written since."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._port = folder, free_port()
        self.address = f"redis://127.0.0.1:{self._port}"
        self.client = Redis.from_url(self.address, socket_timeout=5, retry=Retry(NoBackoff(), 1))
        self.start()

    def start(self) -> None:
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self._port)]
        command += ["--dir", str(self._folder), "--save", "", "--shutdown-on-sigterm", "save"]
        command += ["--maxmemory-policy", "noeviction"]
        self.process = launch(command, self._folder / "redis.log", "Ready to accept connections", False)
