"""Find Java, Maven, Redis, Alertmanager and the Kafka jars, fetching whichever is missing."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(__file__).resolve().parent.parent / ".cache"
POM = Path(__file__).with_name("pom.xml")

# command: (conda-forge package if there is one, Debian package)
PACKAGES = {
    "redis-server": ("redis-server", "redis-server"),
    "java": ("openjdk=17", "default-jre-headless"),
    "mvn": ("maven", "maven"),
    "prometheus-alertmanager": (None, "prometheus-alertmanager"),
}


def program(command: str) -> str:
    conda_package, debian_package = PACKAGES[command]
    prefix = CACHE / command
    if found := shutil.which(command, path=_search_path()):
        return found
    if conda_package and (conda := shutil.which("micromamba") or shutil.which("conda")):
        install = [conda, "create", "-qy", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
        subprocess.run([*install, conda_package], check=True, stdout=subprocess.DEVNULL)
    elif shutil.which("apt-get") and os.geteuid() == 0:
        subprocess.run(["apt-get", "-qq", "update"], check=True)
        subprocess.run(["apt-get", "-qq", "install", "-y", debian_package], check=True)
    if found := shutil.which(command, path=_search_path()):
        return found
    otherwise = (
        ", or install micromamba so that it can be fetched, or set RAMPGUARD_KAFKA and RAMPGUARD_REDIS to servers "
        "that are running"
    )
    raise RuntimeError(f"{command} is missing. Install it (Debian: {debian_package}){otherwise * bool(conda_package)}.")


def kafka_classpath() -> str:
    jars = CACHE / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:8]}"
    if not jars.exists():
        partial = jars.with_suffix(".partial")
        program("java")
        fetch = [program("mvn"), "-q", "-B", "-f", str(POM), "dependency:copy-dependencies"]
        subprocess.run(
            [*fetch, f"-DoutputDirectory={partial}"],
            check=True,
            stdout=sys.stderr,
            env=os.environ | {"PATH": _search_path()},
        )
        partial.rename(jars)
    return str(jars / "*")


def _search_path() -> str:
    return os.pathsep.join([os.environ["PATH"], *(str(CACHE / command / "bin") for command in PACKAGES)])
