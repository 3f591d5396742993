"""`make services` and `make services-stop`: servers that outlive the command."""

import shutil
import sys
from pathlib import Path

import psutil

from devtools.programs import CACHE
from devtools.servers import start_kafka, start_redis

SERVICES = {"RAMPGUARD_KAFKA": (start_kafka, 19092), "RAMPGUARD_REDIS": (start_redis, 16379)}


def running(folder: Path) -> psutil.Process | None:
    """The recorded process, unless it has ended and its id has gone to another."""
    try:
        pid, started = (folder / "pid").read_text().split()
        process = psutil.Process(int(pid))
        alive = abs(process.create_time() - float(started)) < 2 and process.status() != psutil.STATUS_ZOMBIE
        return process if alive else None
    except (FileNotFoundError, psutil.NoSuchProcess):
        return None


def main(action: str) -> None:
    for variable, (start, port) in SERVICES.items():
        folder = CACHE / "services" / variable.lower()
        process = running(folder)
        if action == "stop":
            if process:
                process.kill()
            shutil.rmtree(folder, ignore_errors=True)
            continue
        if not process:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            server = start(folder, port, detach=True)
            pid = server.process.pid
            (folder / "pid").write_text(f"{pid} {psutil.Process(pid).create_time()}")
            (folder / "address").write_text(server.address)
        print(f"export {variable}={(folder / 'address').read_text()}")


if __name__ == "__main__":
    main(sys.argv[1])
