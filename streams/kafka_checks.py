"""Find out at the start whether Kafka lets us in and permits what we do.

aiokafka reports every failure to connect as "unable to bootstrap", and Faust waits for ever on a group that it may
not join, so these ask for themselves and name the setting or the ACL.
"""

import asyncio
import ssl
from collections.abc import Mapping, Sequence
from typing import Any

from aiokafka import errors
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Schema, String

from streams.broker import open_client
from streams.connection import CLIENT_ID, Security, security_of
from streams.runtime import ServiceError

_TIMEOUT = 10  # seconds
_OPERATION_BITS = {"Read": 1 << 3, "Write": 1 << 4}
_NOT_TOLD = -(1 << 31)
_TEXT, _NODES = String("utf-8"), Array(Int32)


async def check_connection(servers: str) -> None:
    """One of the bootstrap servers must let us in, and then one of the brokers that it advertises."""
    security = security_of(servers)
    addresses = [(host, port) for host, port, _ in collect_hosts(servers, randomize=False)]
    brokers = await _ask_any(addresses, security, f"Cannot use Kafka at {servers} (RAMPGUARD_KAFKA)")
    if brokers and not set(brokers) <= set(addresses):
        await _ask_any(brokers, security, f"Cannot use the brokers that {servers} (RAMPGUARD_KAFKA) advertises")


async def _ask_any(addresses: list[tuple[str, int]], security: Security, complaint: str) -> list[tuple[str, int]]:
    attempts = [asyncio.create_task(_brokers_known_to(*each, security)) for each in addresses]
    problems = []
    try:
        for attempt in asyncio.as_completed(attempts):
            try:
                return await attempt
            except ServiceError as problem:
                problems.append(str(problem))
    finally:
        for each in attempts:
            each.cancel()
        await asyncio.gather(*attempts, return_exceptions=True)
    raise ServiceError(f"{complaint}: {' '.join(problems[:3])}")


async def _brokers_known_to(host: str, port: int, security: Security) -> list[tuple[str, int]]:
    try:
        async with asyncio.timeout(_TIMEOUT):
            connection = await create_conn(host, port, client_id=CLIENT_ID, **security.options())
            try:
                return [(each[1], each[2]) for each in (await connection.send(MetadataRequest([]))).brokers]
            finally:
                connection.close()
    except (errors.KafkaError, OSError, ValueError) as error:
        raise ServiceError(f"{host}:{port} {_explained(error, security)}.") from None


def _explained(error: Exception, security: Security) -> str:
    protocol = f"RAMPGUARD_KAFKA_SECURITY_PROTOCOL, which is {security.protocol}"
    match error:
        case ssl.SSLCertVerificationError() if "mismatch" in error.verify_message:
            return "has a certificate for another name; use a name that it lists"
        case ssl.SSLCertVerificationError():
            return f"has an untrusted certificate ({error.verify_message}); check RAMPGUARD_KAFKA_SSL_CA_LOCATION"
        case errors.SaslAuthenticationFailed():
            return "refused the login; check RAMPGUARD_KAFKA_SASL_USERNAME and RAMPGUARD_KAFKA_SASL_PASSWORD"
        case errors.UnsupportedSaslMechanismError():
            return "does not offer the mechanism in RAMPGUARD_KAFKA_SASL_MECHANISM"
        case errors.IllegalSaslStateError():
            return f"expects no SASL; check {protocol}"
        case errors.KafkaConnectionError() | ssl.SSLError() | ConnectionResetError() | BrokenPipeError():
            certificate = ", and whether it wants a client certificate (RAMPGUARD_KAFKA_SSL_CERTIFICATE_LOCATION)"
            return f"hung up; check {protocol}{certificate if security.tls else ''}"
        case TimeoutError():
            return f"did not answer in {_TIMEOUT} s; check the address, and {protocol}"
    return f"cannot be reached ({error})"


async def check_topics(servers: str, needs: Mapping[str, Sequence[str]]) -> None:
    """`needs` has the operations for each topic, which need not exist yet."""
    async with open_client(servers) as client:
        try:
            answer = await client.send(client.get_random_node(), _TopicRights(list(needs)))
        except NotImplementedError:  # before Kafka 2.3; a missing ACL then shows when it is first needed
            return
    missing = []
    for code, topic, _, _, allowed in answer.topics:
        if errors.for_code(code) is errors.TopicAuthorizationFailedError:
            allowed = 0
        if allowed != _NOT_TOLD:
            missing += [f"{each} on topic {topic}" for each in needs[topic] if not allowed & _OPERATION_BITS[each]]
    if missing:
        raise ServiceError(f"Kafka's ACLs must allow {', '.join(sorted(missing))}.")


async def check_group(servers: str, group: str, prefix: str) -> None:
    """Any broker checks the ACL of a heartbeat before it looks for the member, so this joins nothing."""
    async with open_client(servers) as client:
        answer = await client.send(client.get_random_node(), HeartbeatRequest(group, -1, ""))
    if errors.for_code(answer.error_code) is errors.GroupAuthorizationFailedError:
        raise ServiceError(f"Kafka's ACLs must allow Read on the groups with the prefix {prefix}.")


# Version 8 of Metadata is the first to list the authorized operations, and aiokafka stops at 5.
class _TopicRightsResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 8
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", Array(("node_id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        (
            "topics",
            Array(
                ("error_code", Int16),
                ("topic", _TEXT),
                ("is_internal", Boolean),
                (
                    "partitions",
                    Array(
                        ("error_code", Int16),
                        *((name, Int32) for name in ("partition", "leader", "leader_epoch")),
                        *((name, _NODES) for name in ("replicas", "isr", "offline_replicas")),
                    ),
                ),
                ("topic_authorized_operations", Int32),
            ),
        ),
        ("cluster_authorized_operations", Int32),
    )


class _TopicRightsStruct(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 8, _TopicRightsResponse
    SCHEMA = Schema(
        ("topics", Array(_TEXT)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
    )


class _TopicRights(Request[_TopicRightsStruct]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, topics: list[str]) -> None:
        self._topics = topics

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class(self._topics, False, False, True)
