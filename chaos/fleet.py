"""The workers, and a supervisor that replaces any that exits."""

import random
import threading

from devtools.deployment import Deployment, Worker


class Fleet:
    def __init__(self, deployment: Deployment, plan: str, size: int) -> None:
        self._deployment, self._plan = deployment, plan
        self.workers = [deployment.serve(plan) for _ in range(size)]
        self.unprompted_exits: list[Worker] = []
        self._victims: set[Worker] = set()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._supervisor = threading.Thread(target=self._supervise)
        self._supervisor.start()

    def _supervise(self) -> None:
        while not self._closing.wait(1):
            with self._lock:
                for index, worker in enumerate(self.workers):
                    if worker.process.poll() is not None:
                        self.unprompted_exits += [] if worker in self._victims else [worker]
                        self.workers[index] = self._deployment.serve(self._plan)

    def sound(self) -> list[Worker]:
        """Those that run, and that no fault has picked."""
        return [each for each in list(self.workers) if each not in self._victims and each.process.poll() is None]

    def pick(self, rng: random.Random, pid: int | None = None) -> Worker | None:
        """A victim: the worker with this process id, or else any."""
        with self._lock:
            sound = self.sound()
            if not (candidates := [each for each in sound if each.process.pid == pid] or sound):
                return None
            self._victims.add(victim := rng.choice(candidates))
            return victim

    def spare(self, worker: Worker) -> None:
        self._victims.discard(worker)

    def add(self) -> None:
        with self._lock:
            self.workers.append(self._deployment.serve(self._plan))

    def dismiss(self, worker: Worker) -> None:
        with self._lock:
            if worker in self.workers:
                self.workers.remove(worker)
        worker.stop()

    def close(self) -> None:
        self._closing.set()
        self._supervisor.join()
        for worker in self.workers:
            worker.kill()
