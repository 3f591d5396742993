"""TLS, logins, ACLs and Sentinel on real servers, with the permissions that docs/security.md lists."""

import asyncio
import json
import re
import uuid
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

import pytest
from redis.exceptions import ReadOnlyError, ResponseError

from devtools.certificates import Authority
from devtools.deployment import Deployment, eventually
from devtools.receiver import SECRET
from devtools.secured import MASTER, PASSWORD, SENTINEL_PASSWORD, USER, SecuredRedis, secured_kafka
from devtools.servers import free_port
from rampguard.inputs import UsageError
from rampguard.serve import connect
from rampguard.settings import Settings
from streams.broker import open_producer
from streams.frame_feed import FrameFeed
from streams.redis_checks import ACL_RULE, RedisWatch, check_redis, eviction_risk
from streams.redis_client import open_redis
from streams.runtime import ServiceError
from tests.helpers import ARMS, METRICS, messages, plan, visitors
from tests.recount import assert_matches, unit_totals
from tests.waiting import end_offset, until

DOCS = (Path(__file__).parent.parent / "docs" / "security.md").read_text()
KAFKA_ACLS = re.findall(r"^\| (Topic|Group) \| (.+) \| (literal|prefixed) \| (.+) \|$", DOCS, re.MULTILINE)
REDIS_RULE = re.search(r"ACL SETUSER \w+ on >PASSWORD (.+)", DOCS)[1]
KEY_PASSWORD, WRONG = "password-of-the-key", "a-wrong-password"
SECRETS = (PASSWORD, quote(PASSWORD, safe=""), KEY_PASSWORD, SENTINEL_PASSWORD, WRONG)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"), "ours")


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return str(Authority(tmp_path_factory.mktemp("certificates"), "theirs").certificate)


@pytest.fixture(scope="module")
def tls(authority):
    client = authority.issue(USER, KEY_PASSWORD)
    files = {"CA": authority.certificate, "CERTIFICATE": client.certificate, "KEY": client.key}
    return {f"SSL_{key}_LOCATION": str(path) for key, path in files.items()} | {"SSL_KEY_PASSWORD": KEY_PASSWORD}


@pytest.fixture(scope="module")
def broker(authority):
    with secured_kafka(authority) as broker:
        yield broker


@pytest.fixture
def deployment(broker, redis_url, tmp_path):
    with closing(Deployment(broker.addresses["PLAINTEXT"], redis_url, tmp_path)) as deployment:
        deployment.add_topic("events", 2)
        deployment.name += "-own"  # so that its prefix does not cover the source topic
        yield deployment


@pytest.fixture
def name():
    return f"rampguard-test-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def redises(authority, name):
    with closing(SecuredRedis(authority, REDIS_RULE.replace("NAME", name))) as redises:
        yield redises


def grant(broker, deployment, but=None):
    for kind, resource, pattern, operations in KAFKA_ACLS:
        target = f"{deployment.name}-" if resource == "`NAME-`" else deployment.topics[0]
        # Describe, which each of the others implies, must not pass for them.
        allowed = ["Describe" if (kind, pattern, each) == but else each for each in operations.split(", ")]
        broker.allow(kind, target, allowed, is_prefix=pattern == "prefixed")


def prefixed(prefix, variables):
    return {f"{prefix}{key}": value for key, value in variables.items()}


def kafka_login(broker, tls, protocol, mechanism="SCRAM-SHA-256", port_of=None):
    given = {"SECURITY_PROTOCOL": protocol}
    if "SASL" in protocol:
        given |= {"SASL_MECHANISM": mechanism, "SASL_USERNAME": USER, "SASL_PASSWORD": PASSWORD}
    given |= {"SSL": tls, "SASL_SSL": {"SSL_CA_LOCATION": tls["SSL_CA_LOCATION"]}}.get(protocol, {})
    return {"KAFKA": broker.addresses[port_of or protocol]} | prefixed("KAFKA_", given)


def redis_login(tls, port):
    return {"REDIS": f"rediss://{USER}:{quote(PASSWORD, safe='')}@127.0.0.1:{port}"} | prefixed("REDIS_", tls)


def settings(given):
    unused = {"KAFKA": f"127.0.0.1:{free_port()}", "REDIS": f"redis://127.0.0.1:{free_port()}", "TOPICS": "events"}
    return Settings.from_environment(prefixed("RAMPGUARD_", unused | given))


def settings_of(deployment, given):
    return settings({"REDIS": deployment.redis_url, "NAME": deployment.name, "TOPICS": deployment.topics[0]} | given)


async def complaint_of(chosen):
    async with open_redis(chosen.redis) as redis:
        with pytest.raises(ServiceError) as refused:
            await connect(redis, chosen)
    return str(refused.value)


def assert_no_secret(text):
    assert [each for each in SECRETS if each in text] == []


def test_a_worker_with_the_documented_permissions_aborts_across_a_failover(
    broker, deployment, authority, tls, receiver, tmp_path
):
    grant(broker, deployment)
    with closing(SecuredRedis(authority, REDIS_RULE.replace("NAME", deployment.name))) as redises:
        replica = redises.start_replica(master := redises.start())
        sentinels = f"127.0.0.1:{free_port()},127.0.0.1:{redises.start_sentinel(master)}"
        (secret := tmp_path / "password").write_text(f"{PASSWORD}\n")
        given = kafka_login(broker, tls, "SASL_SSL", "SCRAM-SHA-512") | prefixed("REDIS_", tls)
        given |= {"KAFKA_SASL_PASSWORD": "", "KAFKA_SASL_PASSWORD_FILE": str(secret), "LOG_LEVEL": "debug"}
        given |= {"REDIS": f"rediss+sentinel://{USER}@{sentinels}/{MASTER}/1", "REDIS_PASSWORD_FILE": str(secret)}
        given |= {"REDIS_SENTINEL_PASSWORD": SENTINEL_PASSWORD}
        deployment.environment = prefixed("RAMPGUARD_", given) | {"HOOK_SECRET": SECRET}
        [topic] = deployment.topics
        calm = visitors(300, dict.fromkeys(ARMS, 0.3), seed=1)
        harm = visitors(3000, {"control": 0.4, "treatment": 0.1}, seed=2, prefix="later")
        deployment.produce([*messages(calm, topic, topic), (topic, None, b"{")])
        worker = deployment.serve(plan() + receiver.in_plan())
        worker.status_after(len(calm) + 1)

        redises.client(replica).config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        redises.servers[master].process.kill()
        deployment.produce(messages(harm, topic, topic))
        eventually(lambda: receiver.decisions("abort"), explain=worker.log)
        status = worker.status_after(len(calm + harm) + 1)
        assert_matches(status["experiments"]["e"], unit_totals(calm + harm, "e", ARMS, METRICS))
        eventually(lambda: "rampguard_redis_may_evict 1.0" in worker.get("/metrics"))
        for own in ("rejected", "decisions"):
            eventually(lambda own=own: end_offset(deployment, f"{deployment.name}-{own}"), explain=worker.log)
        assert worker.stop() == 0
        denied = [each for each in redises.client(replica).acl_log() if each["username"] == USER]
    assert denied == []
    assert_no_secret(worker.log())
    assert "Authorization" not in worker.log()
    assert all(json.loads(line)["message"] for line in worker.log().splitlines())


@pytest.mark.parametrize(
    ("protocol", "mechanism"), [("SSL", ""), ("SASL_SSL", "PLAIN"), ("SASL_PLAINTEXT", "SCRAM-SHA-256")]
)
async def test_frames_travel_under_every_other_login(broker, deployment, tls, protocol, mechanism):
    grant(broker, deployment)
    chosen, frames = settings_of(deployment, kafka_login(broker, tls, protocol, mechanism)), []

    async def on_frame(shard, offset, value):
        frames.append(value)

    async with open_redis(chosen.redis) as redis, open_producer(chosen.kafka) as producer:
        site = await connect(redis, chosen)
        running = asyncio.create_task((feed := FrameFeed(site, set(), on_frame)).run())
        try:
            await until(lambda: frames, lambda: producer.send_and_wait(site.frames_topic, b"frame", partition=0))
        finally:
            running.cancel()
            await feed.leave()
    assert frames[0] == b"frame"


async def test_a_wrong_kafka_setting_is_named(broker, deployment, tls, stranger, caplog):
    def login(protocol, **more):
        return kafka_login(broker, tls, protocol, **more)

    without_certificate = {f"KAFKA_SSL_{key}": "" for key in ("CERTIFICATE_LOCATION", "KEY_LOCATION")}
    by_name = {"KAFKA": broker.addresses["SSL"].replace("127.0.0.1", "localhost")}
    mistakes = [
        (login("SASL_SSL") | {"KAFKA_SASL_PASSWORD": WRONG}, "refused the login.*KAFKA_SASL_PASSWORD"),
        (login("SASL_SSL", mechanism="PLAIN") | {"KAFKA_SASL_PASSWORD": WRONG}, "refused the login"),
        (login("SASL_SSL") | {"KAFKA_SSL_CA_LOCATION": stranger}, "untrusted.*KAFKA_SSL_CA_LOCATION"),
        (login("SSL") | by_name, "certificate for another name"),
        (login("SSL") | without_certificate, "KAFKA_SSL_CERTIFICATE_LOCATION"),
        (login("SASL_PLAINTEXT", mechanism="PLAIN"), "KAFKA_SASL_MECHANISM"),
        (login("PLAINTEXT", port_of="SSL"), "SECURITY_PROTOCOL, which is PLAINTEXT"),
        (login("PLAINTEXT", port_of="SASL_PLAINTEXT"), "SECURITY_PROTOCOL, which is PLAINTEXT"),
        (login("SSL", port_of="PLAINTEXT"), "SECURITY_PROTOCOL, which is SSL"),
        (login("SASL_PLAINTEXT", port_of="PLAINTEXT"), "expects no SASL"),
        (login("SSL"), f"ACLs must allow .*Read on topic {deployment.topics[0]}"),
    ]
    for given, expected in mistakes:
        complaint = await complaint_of(settings_of(deployment, given))
        assert re.search(expected, complaint)
        assert_no_secret(complaint + caplog.text)


@pytest.mark.parametrize(
    "lacking",
    [(kind, pattern, each) for kind, _, pattern, some in KAFKA_ACLS for each in some.split(", ")],
    ids=" ".join,
)
async def test_each_documented_kafka_acl_is_needed_and_named(broker, deployment, tls, lacking):
    grant(broker, deployment, but=lacking)
    kind, pattern, operation = lacking
    resource = f"{deployment.name}-" if pattern == "prefixed" else deployment.topics[0]
    complaint = await complaint_of(settings_of(deployment, kafka_login(broker, tls, "SSL")))
    assert re.search(f"ACLs must allow {operation} on .*{kind.lower()}.* {resource}", complaint)


async def test_an_unfit_redis_or_a_wrong_setting_is_named(redises, tls, stranger, name, caplog):
    replica = redises.start_replica(port := redises.start())
    sentinel, right = redises.start_sentinel(port), redis_login(tls, port)
    through = {"REDIS": f"rediss+sentinel://127.0.0.1:{sentinel}/{MASTER}"}
    evicting = redises.start("--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lfu")
    cluster = redises.start("--cluster-enabled", "yes", "--tls-cluster", "yes", "--cluster-port", str(free_port()))
    redises.client(port).execute_command("ACL SETUSER blind on nopass ~* +@all -info")
    mistakes = [
        (right | {"REDIS": f"rediss://{USER}:{WRONG}@127.0.0.1:{port}"}, "check the user and the password"),
        (right | {"REDIS_SSL_CA_LOCATION": stranger}, "REDIS_SSL_CA_LOCATION"),
        (right | {"REDIS": f"rediss://localhost:{port}"}, "mismatch"),
        (right | {"REDIS_SSL_CERTIFICATE_LOCATION": "", "REDIS_SSL_KEY_LOCATION": ""}, "SSL_CERTIFICATE_LOCATION"),
        ({"REDIS": f"redis://127.0.0.1:{port}"}, "rediss://"),
        (right | {"NAME": "other"}, ACL_RULE.format(name="other")),
        (right | {"REDIS": f"rediss://blind:x@127.0.0.1:{port}"}, "+info"),
        (right | through | {"REDIS_SENTINEL_PASSWORD": WRONG}, "REDIS_SENTINEL_PASSWORD"),
        (right | {"REDIS": f"rediss://:{SENTINEL_PASSWORD}@127.0.0.1:{sentinel}"}, "it is a Sentinel"),
        (redis_login(tls, replica), "it is a replica"),
        (redis_login(tls, evicting), "maxmemory-policy is allkeys-lfu"),
        (redis_login(tls, cluster), "Cluster is not supported"),
    ]
    for given, expected in mistakes:
        complaint = await complaint_of(settings({"NAME": name} | given))
        assert expected in complaint
        assert_no_secret(complaint + caplog.text)
    assert ACL_RULE.format(name="NAME") == REDIS_RULE


@pytest.mark.parametrize(
    ("info", "is_risky"),
    [
        ({"maxmemory": 1, "maxmemory_policy": "noeviction"}, False),
        ({"maxmemory": 1, "maxmemory_policy": "volatile-ttl"}, False),
        ({"maxmemory": 0, "maxmemory_policy": "allkeys-lru"}, False),
        ({"maxmemory": 1, "maxmemory_policy": "allkeys-random"}, True),
        ({"maxmemory": 1, "maxmemory_policy": "yet-to-be-invented"}, True),
        ({"maxmemory_policy": "allkeys-lru"}, True),
    ],
)
def test_only_a_limit_with_a_policy_for_all_keys_is_a_risk(info, is_risky):
    assert bool(eviction_risk(info)) == is_risky


async def test_a_later_eviction_policy_is_flagged_and_an_eviction_is_fatal(redises, tls, name):
    boss = redises.client(port := redises.start())
    async with open_redis(settings(redis_login(tls, port)).redis) as redis:
        await check_redis(redis, name)
        watch = RedisWatch(redis)
        boss.config_set("maxmemory", "20mb", "maxmemory-policy", "allkeys-lru")
        await watch.probe()
        assert (watch.is_usable, watch.may_evict) == (True, True)
        for number in range(200):
            boss.set(f"filler-{number}", bytes(200_000))
        with pytest.raises(ServiceError, match="begun to evict"):
            await watch.probe()


async def test_a_demoted_master_is_left(redises, tls, name):
    """Without Sentinel, only new connections would look its name up again."""
    boss, key = redises.client(port := redises.start()), f"{{{name}}}:key"
    async with open_redis(settings(redis_login(tls, port)).redis) as redis:
        before = set(await asyncio.gather(*(redis.client_id() for _ in range(3))))
        boss.replicaof("127.0.0.1", redises.start())
        with pytest.raises(ReadOnlyError):
            await redis.eval("redis.call('SET', KEYS[1], 1)", 1, key)
        assert before.isdisjoint(await asyncio.gather(*(redis.client_id() for _ in range(3))))
        await (watch := RedisWatch(redis)).probe()
        assert not watch.is_usable


async def test_a_planned_failover_is_followed_while_the_old_master_lives(redises, tls, name):
    replica = redises.start_replica(master := redises.start())
    url = f"rediss+sentinel://127.0.0.1:{(sentinel := redises.start_sentinel(master))}/{MASTER}"
    given = redis_login(tls, master) | {"REDIS": url, "REDIS_SENTINEL_PASSWORD": SENTINEL_PASSWORD}
    boss, key = redises.client(sentinel, SENTINEL_PASSWORD), f"{{{name}}}:key"

    def fail_over():
        with suppress(ResponseError):  # until Sentinel has heard from the replica
            return boss.execute_command("SENTINEL FAILOVER", MASTER)

    async with open_redis(settings(given).redis) as redis:
        await redis.set(key, "before")
        eventually(fail_over)
        eventually(lambda: boss.sentinel_master(MASTER)["port"] == replica)
        await RedisWatch(redis).probe()
        await redis.set(key, "after")
    assert redises.client(replica).get(key) == b"after"


SASL = {"KAFKA_SECURITY_PROTOCOL": "sasl_ssl", "KAFKA_SASL_MECHANISM": "plain", "KAFKA_SASL_USERNAME": USER}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"KAFKA_SECURITY_PROTOCOL": "TLS"}, "SECURITY_PROTOCOL must be one of"),
        ({"KAFKA_SASL_PASSWORD": WRONG}, "SASL_PASSWORD is unknown, or has no use while .* is PLAINTEXT"),
        ({"KAFKA_SECURITY_PROTOCOL": "SSL", "KAFKA_SSL_CAFILE": "ca.pem"}, "SSL_CAFILE is unknown"),
        ({"KAFKA_SECURITY_PROTOCOL": "SSL", "KAFKA_SSL_CA_LOCATION": WRONG}, "CA_LOCATION must be the path"),
        (SASL, "SASL_PASSWORD is needed"),
        (SASL | {"KAFKA_SASL_MECHANISM": "GSSAPI"}, "SASL_MECHANISM must be one of"),
        (SASL | {"KAFKA_SASL_PASSWORD_FILE": WRONG}, "PASSWORD_FILE must be the path"),
        (SASL | {"KAFKA_SASL_PASSWORD": WRONG, "KAFKA_SASL_PASSWORD_FILE": __file__}, "both set"),
        ({"REDIS": "rediss://127.0.0.1:1?ssl_cert_reqs=none"}, "no option"),
        ({"REDIS_SSL_CA_LOCATION": "ca.pem"}, "no use with a redis:// URL"),
        ({"REDIS": f"redis://:{WRONG}@127.0.0.1:1", "REDIS_PASSWORD": PASSWORD}, "keep one"),
        ({"REDIS": f"redis+sentinel://:{WRONG}@127.0.0.1:1"}, "/MASTER"),
        ({"REDIS": f"redis+sentinel://:{WRONG}/x@127.0.0.1:1/main"}, "percent-encode"),
    ],
)
def test_unusable_security_settings_are_refused_and_not_repeated(given, message):
    with pytest.raises(UsageError, match=message) as refused:
        settings(given)
    assert_no_secret(str(refused.value))


@pytest.mark.parametrize("password", ["", WRONG])
def test_an_encrypted_key_needs_its_password(tls, password):
    with pytest.raises(UsageError, match="KAFKA_SSL_KEY_PASSWORD"):
        settings(prefixed("KAFKA_", tls | {"SECURITY_PROTOCOL": "SSL", "SSL_KEY_PASSWORD": password}))


def test_settings_show_no_secret_and_ignore_what_kubernetes_adds(tls):
    chosen = settings(SASL | {"KAFKA_SASL_PASSWORD": PASSWORD, "KAFKA_PORT": "tcp://kafka"} | redis_login(tls, 1))
    assert chosen.kafka.security.protocol == "SASL_SSL"
    assert_no_secret(f"{chosen!r} {chosen.kafka.security!r}")
