import contextlib
import shutil

import pytest

pytest.register_assert_rewrite("support")

from support import tiny  # noqa: E402
from support.processes import Stage  # noqa: E402
from support.reference import Reference  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="Where stages and kernels run: cpu or cuda.")


@pytest.fixture(scope="session")
def device(request):
    return {"cuda": "cuda:0"}.get(name := request.config.getoption("--device"), name)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("tiny llama"))


@pytest.fixture
def own_model(model, tmp_path):
    """A copy that the test may damage."""
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture(scope="session")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="module")
def stages(device):
    """Four stage processes. One router after another takes them over, each with its own model and split."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Stage(device=device)) for _ in range(4)]
