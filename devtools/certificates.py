"""A throwaway certificate authority."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from devtools.programs import program


@dataclass(frozen=True)
class Identity:
    certificate: Path
    key: Path


class Authority:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._own = self._make(name, "", ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"], [])
        self.certificate = self._own.certificate

    def issue(self, name: str, password: str = "") -> Identity:
        """For a client or a server. It is valid for 127.0.0.1, and not for localhost."""
        extensions = ["basicConstraints=critical,CA:FALSE", "subjectAltName=IP:127.0.0.1"]
        return self._make(name, password, extensions, ["-CA", str(self.certificate), "-CAkey", str(self._own.key)])

    def _make(self, name: str, password: str, extensions: list[str], signer: list[str]) -> Identity:
        made = Identity(self._folder / f"{name}.crt", self._folder / f"{name}.key")
        command = [program("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-days", "2", "-subj", f"/CN={name}", "-out", str(made.certificate), "-keyout", str(made.key)]
        command += ["-passout", f"pass:{password}"] if password else ["-noenc"]
        command += [f"-addext={each}" for each in extensions]
        subprocess.run([*command, *signer], check=True, capture_output=True)
        return made
