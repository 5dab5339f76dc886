import pytest
from agent_scripts import KEY, OTHER_KEY, SCRIPTS

from support import scripted
from support.processes import Stage, router


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return scripted.build(tmp_path_factory.mktemp("scripted"), SCRIPTS)


@pytest.fixture(scope="module")
def server(scripted_model, stages):
    flags = "--api-key", KEY, OTHER_KEY, "--served-model-name", "m", "--max-model-len", 4096
    with router(scripted_model, stages[:2], *flags) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server.ready()


@pytest.fixture
def fragile(scripted_model):
    """A server that gives up at once when its only stage, which is yielded too, is lost."""
    with (
        Stage() as stage,
        router(scripted_model, [stage], "--recovery-timeout", 1, "--kv-cache-tokens", 65536) as server,
    ):
        yield server.ready(), stage
