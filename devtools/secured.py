"""Kafka and Redis as they are run in earnest: with TLS, logins, ACLs and Sentinel."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from confluent_kafka import admin
from redis import Redis

from devtools.certificates import Authority
from devtools.deployment import eventually
from devtools.programs import program
from devtools.servers import Server, free_port, launch, start_kafka, start_redis, temporary
from streams.connection import PROTOCOLS

USER, PASSWORD = "rampguard", "p@ss/word#of+a=test"
SENTINEL_PASSWORD, MASTER = "password-of-the-sentinel", "Main"
_SCRAM = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
_PLAIN = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'


@dataclass(frozen=True)
class SecuredKafka:
    """Whoever comes in over PLAINTEXT may do anything. All others need ACLs."""

    addresses: dict[str, str]  # by security protocol
    admin: admin.AdminClient

    def allow(self, kind: str, name: str, operations: Sequence[str], is_prefix: bool = False) -> None:
        pattern = admin.ResourcePatternType.PREFIXED if is_prefix else admin.ResourcePatternType.LITERAL
        resource = admin.ResourceType[kind.upper()], name, pattern, f"User:{USER}", "*"
        allow = admin.AclPermissionType.ALLOW
        wanted = [admin.AclBinding(*resource, admin.AclOperation[each.upper()], allow) for each in operations]
        for creation in self.admin.create_acls(wanted).values():
            creation.result()
        everything = admin.AclBindingFilter(*resource, admin.AclOperation.ANY, allow)
        eventually(lambda: set(wanted) <= set(self.admin.describe_acls(everything).result()))


@contextmanager
def secured_kafka(authority: Authority) -> Iterator[SecuredKafka]:
    addresses = {protocol: f"127.0.0.1:{free_port()}" for protocol in PROTOCOLS if protocol != "PLAINTEXT"}
    broker = authority.issue("broker")
    keystore = broker.key.with_suffix(".pem")
    keystore.write_text(broker.key.read_text() + broker.certificate.read_text())
    listeners = ",".join(["PLAINTEXT://127.0.0.1:{port}", *(f"{key}://{value}" for key, value in addresses.items())])
    properties = {
        "listeners": listeners + ",CONTROLLER://127.0.0.1:{controller_port}",
        "advertised.listeners": listeners,
        "listener.security.protocol.map": ",".join(["CONTROLLER:PLAINTEXT", *(f"{each}:{each}" for each in PROTOCOLS)]),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keystore,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": authority.certificate,
        "ssl.client.auth": "required",  # on the SSL listener alone
        "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.sasl_plaintext.sasl.enabled.mechanisms": "SCRAM-SHA-256",
        "listener.name.sasl_plaintext.scram-sha-256.sasl.jaas.config": _SCRAM,
        "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": _SCRAM,
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": _SCRAM,
        "listener.name.sasl_ssl.plain.sasl.jaas.config": _PLAIN,
    }
    more = "".join(f"{key}={value}\n" for key, value in properties.items())
    with temporary(partial(start_kafka, more=more)) as server:
        client = admin.AdminClient({"bootstrap.servers": server.address, "log_level": 0})
        for mechanism in (admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512):
            user = admin.UserScramCredentialUpsertion(
                USER, admin.ScramCredentialInfo(mechanism, 4096), PASSWORD.encode()
            )
            client.alter_user_scram_credentials([user])[USER].result()
        yield SecuredKafka(addresses | {"PLAINTEXT": server.address}, client)


class SecuredRedis:
    """Servers that speak only TLS and want a client certificate. The user `default` may do anything."""

    def __init__(self, authority: Authority, rule: str) -> None:
        own = authority.issue("redis")
        files = {"cert-file": own.certificate, "key-file": own.key, "ca-cert-file": authority.certificate}
        self._tls = ["--port", "0", "--tls-replication", "yes"]
        self._tls += [part for key, path in files.items() for part in (f"--tls-{key}", str(path))]
        self._files = {"ssl_certfile": own.certificate, "ssl_keyfile": own.key, "ssl_ca_certs": authority.certificate}
        self._user = ["--user", USER, "on", f">{PASSWORD}", *rule.split()]
        self._stack = ExitStack()
        self.servers: dict[int, Server] = {}  # by port

    def start(self, *more: str) -> int:
        port = free_port()
        options = [*self._tls, "--tls-port", str(port), *self._user, "--repl-diskless-sync-delay", "0", *more]
        self.servers[port] = self._stack.enter_context(temporary(partial(start_redis, more=options), port))
        return port

    def start_replica(self, master: int) -> int:
        port = self.start("--replicaof", "127.0.0.1", str(master))
        eventually(lambda: self.client(port).info()["master_link_status"] == "up")
        return port

    def start_sentinel(self, master: int) -> int:
        """One is a quorum here. Its replicas must be running."""

        def start(folder: Path, port: int) -> Server:
            lines = [f"sentinel monitor {MASTER} 127.0.0.1 {master} 1", f"requirepass {SENTINEL_PASSWORD}"]
            lines += [f"sentinel down-after-milliseconds {MASTER} 2000", f"sentinel failover-timeout {MASTER} 5000"]
            (config := folder / "sentinel.conf").write_text("\n".join([*lines, f"dir {folder}", ""]))
            command = [program("redis-server"), str(config), "--sentinel", "--bind", "127.0.0.1", *self._tls]
            process = launch([*command, "--tls-port", str(port)], folder / "sentinel.log", "+slave", False)
            return Server(f"127.0.0.1:{port}", process)

        self._stack.enter_context(temporary(start, port := free_port()))
        return port

    def client(self, port: int, password: str | None = None) -> Redis:
        files = {key: str(path) for key, path in self._files.items()}
        return self._stack.enter_context(Redis("127.0.0.1", port, password=password, ssl=True, **files))

    def close(self) -> None:
        self._stack.close()
