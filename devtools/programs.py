"""Find the servers that tests run, and what those need, fetching whichever is missing."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

CACHE = Path(__file__).resolve().parent.parent / ".cache"
_ONE_AT_A_TIME = FileLock(CACHE / "fetching.lock")  # tests run in two processes
POM = Path(__file__).with_name("pom.xml")

# command: (conda-forge package if there is one, Debian package)
PACKAGES = {
    "redis-server": ("redis-server", "redis-server"),
    "openssl": ("openssl", "openssl"),
    "java": ("openjdk=17", "default-jre-headless"),
    "mvn": ("maven", "maven"),
    "prometheus-alertmanager": (None, "prometheus-alertmanager"),
    "node": ("nodejs=20", "nodejs"),
    "npm": ("nodejs=20", "npm"),
    "postgres": ("postgresql", "postgresql"),
}
UNLEASH_VERSION = "7.5.1"  # later ones need Node.js 22


@_ONE_AT_A_TIME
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
    is_replaceable = command in ("redis-server", "java", "mvn")
    raise RuntimeError(f"{command} is missing. Install it (Debian: {debian_package}){otherwise * is_replaceable}.")


@_ONE_AT_A_TIME
def kafka_classpath() -> str:
    jars = CACHE / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:8]}"
    if not jars.exists():
        partial = jars.with_suffix(".partial")
        program("java")
        fetch = [program("mvn"), "-q", "-B", "-f", str(POM), "dependency:copy-dependencies"]
        _run_installer([*fetch, f"-DoutputDirectory={partial}"])
        partial.rename(jars)
    return str(jars / "*")


def unleash_script() -> Path:
    folder = CACHE / f"unleash-{UNLEASH_VERSION}"
    if not folder.exists():
        partial = CACHE / "unleash.partial"
        partial.mkdir(parents=True, exist_ok=True)
        program("node")
        fetch = [program("npm"), "install", f"--prefix={partial}", "--ignore-scripts", "--no-audit", "--no-fund"]
        _run_installer([*fetch, f"unleash-server@{UNLEASH_VERSION}"])
        partial.rename(folder)
    return folder / "node_modules" / "unleash-server" / "dist" / "server.js"


def _run_installer(command: list[str]) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"PATH": _search_path()})


def _search_path() -> str:
    fetched = (CACHE / command / "bin" for command in PACKAGES)
    debian_postgres = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return os.pathsep.join(map(str, [os.environ["PATH"], *fetched, *debian_postgres]))
