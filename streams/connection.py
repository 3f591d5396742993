"""How to reach Kafka. Every client takes its options from here."""

import ssl
from dataclasses import dataclass, field
from typing import Any, Self

REQUEST_TIMEOUT = 15  # seconds
CLIENT_ID = "rampguard"
PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


@dataclass(frozen=True)
class Login:
    mechanism: str
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Security:
    tls: ssl.SSLContext | None = None
    login: Login | None = None

    @property
    def protocol(self) -> str:
        return ("SASL_" if self.login else "") + ("SSL" if self.tls else "PLAINTEXT")

    def options(self) -> dict[str, Any]:
        """As aiokafka takes them."""
        options = {"security_protocol": self.protocol, "ssl_context": self.tls}
        if login := self.login:
            options["sasl_mechanism"] = login.mechanism
            options |= {"sasl_plain_username": login.username, "sasl_plain_password": login.password}
        return options


class Servers(str):
    """Bootstrap servers that carry their security with them, and show none of it. A plain string has none."""

    security = Security()

    def secured(self, security: Security) -> Self:
        servers = type(self)(self)
        servers.security = security
        return servers


def security_of(servers: str) -> Security:
    return servers.security if isinstance(servers, Servers) else Security()


def client_options(servers: str) -> dict[str, Any]:
    basics = {"bootstrap_servers": str(servers), "client_id": CLIENT_ID, "request_timeout_ms": 1000 * REQUEST_TIMEOUT}
    return basics | security_of(servers).options()
