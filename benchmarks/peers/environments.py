"""Each peer's command, after installing its pinned libraries in a folder of its own."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from devtools.programs import CACHE, program

HERE = Path(__file__).parent
# A fixed heap and the throughput collector, since pauses do not matter here.
JVM_OPTIONS = ["-Xms2g", "-Xmx2g", "-XX:+AlwaysPreTouch", "-XX:+UseParallelGC"]
# The compiler's time is taken off, which needs its threads to stay.
JVM_OPTIONS += ["-XX:-UseDynamicNumberOfCompilerThreads"]


def python_peer(module: str) -> list[str]:
    requirements = HERE / "requirements" / f"{module}.txt"

    def install(folder: Path) -> None:
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--python", folder / "bin/python", "-r", requirements], check=True)

    return [str(_installed(module, [requirements], install) / "bin/python"), "-m", f"benchmarks.peers.{module}"]


def kafka_streams() -> list[str]:
    pom, source, java = HERE / "pom.xml", HERE / "KafkaStreamsPeer.java", program("java")

    def install(folder: Path) -> None:
        fetch = [program("mvn"), "-q", "-B", "-f", pom, "dependency:copy-dependencies", f"-DoutputDirectory={folder}"]
        path = os.pathsep.join([str(Path(java).parent), os.environ["PATH"]])
        subprocess.run(fetch, check=True, stdout=sys.stderr, env=os.environ | {"PATH": path})
        jars = os.pathsep.join(map(str, folder.glob("*.jar")))
        javac = [java, "-m", "jdk.compiler/com.sun.tools.javac.Main"]
        subprocess.run([*javac, "-cp", jars, "-d", folder, source], check=True)

    folder = _installed("kafka_streams", [pom, source], install)
    return [java, *JVM_OPTIONS, "-cp", f"{folder}{os.pathsep}{folder / '*'}", source.stem]


def _installed(name: str, sources: list[Path], install: Callable[[Path], None]) -> Path:
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + sys.version.encode()).hexdigest()
    folder = CACHE.resolve() / "peers" / f"{name}-{digest[:8]}"
    if not (folder / ".ready").exists():
        print(f"installing {name}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        install(folder)
        (folder / ".ready").touch()
    return folder
