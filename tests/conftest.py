from contextlib import closing

import aiohttp
import pytest
from hypothesis import settings

from devtools.deployment import Deployment
from devtools.flag_hook import FlagHook
from devtools.flag_stand_ins import GrowthBook, LaunchDarkly
from devtools.receiver import SECRET, Receiver
from devtools.servers import address_of, start_kafka, start_redis
from devtools.stand_ins import Grafana, PagerDuty, Slack

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def kafka():
    with address_of("RAMPGUARD_KAFKA", start_kafka) as address:
        yield address


@pytest.fixture(scope="session")
def redis_url():
    with address_of("RAMPGUARD_REDIS", start_redis) as address:
        yield address


@pytest.fixture
def deployment(kafka, redis_url, tmp_path):
    with closing(Deployment(kafka, redis_url, tmp_path)) as deployment:
        deployment.environment = {"HOOK_SECRET": SECRET, "RAMPGUARD_CHECKPOINT_SECONDS": "1"}
        yield deployment


@pytest.fixture
def receiver():
    with closing(Receiver()) as receiver:
        yield receiver


@pytest.fixture
def pagerduty():
    with closing(PagerDuty()) as server:
        yield server


@pytest.fixture
def slack():
    with closing(Slack()) as server:
        yield server


@pytest.fixture
def grafana():
    with closing(Grafana()) as server:
        yield server


@pytest.fixture
def flag_hook():
    with closing(FlagHook()) as server:
        yield server


@pytest.fixture
def launchdarkly():
    with closing(LaunchDarkly()) as server:
        yield server


@pytest.fixture
def growthbook():
    with closing(GrowthBook()) as server:
        yield server


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as session:
        yield session
