import pytest
from UnleashClient import UnleashClient

from devtools.unleash import SDK_TOKEN, temporary_unleash


@pytest.fixture(scope="session")
def unleash():
    with temporary_unleash() as server:
        yield server


@pytest.fixture
def unleash_sdk(unleash, tmp_path):
    """The real SDK, which fetches the flags every second."""
    client = UnleashClient(
        f"{unleash.address}/api",
        "rampguard-tests",
        custom_headers={"Authorization": SDK_TOKEN},
        refresh_interval=1,
        disable_metrics=True,
        disable_registration=True,
        cache_directory=str(tmp_path / "unleash-sdk"),
    )
    client.initialize_client()
    yield client
    client.destroy()
