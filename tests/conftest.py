import os
import shutil
from unittest.mock import patch

import pytest

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
# For the tests that reach Ray from this process; they are read when Ray is imported.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# Most test models were never trained, so nothing shows their scale.
os.environ["TAGSERVE_SCALE"] = "0..1"

pytest.register_assert_rewrite("tests.support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture go to the same worker."""
    for item in items:
        shared = ("zoo_models", "demo_models", "changing", "guarded", "drop_in")
        group = next((name for name in shared if name in item.fixturenames), item.module.__name__)
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TAGSERVE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def same_environment():
    """Starting a model in this process hides the cards, which a later test's server must see."""
    with patch.dict(os.environ):
        yield


@pytest.fixture
def no_scale(same_environment):
    del os.environ["TAGSERVE_SCALE"]


@pytest.fixture(scope="session")
def stub_t4(tmp_path_factory):
    """The variables that give a new process the stub driver."""
    from tests.support import stub_driver

    return stub_driver.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session")
def demo_models(tmp_path_factory):
    """What `tagserve demo --build-only` writes. It lacks `animals` on a machine that is offline."""
    from tests.support.servers import tagserve_process

    folder = tmp_path_factory.mktemp("demo")
    tagserve_process("demo", "--build-only", folder)
    return folder


@pytest.fixture(scope="session")
def animals(demo_models):
    if not (demo_models / "animals").exists():
        pytest.skip("the demo ResNet's weights can't be downloaded")
    return demo_models / "animals"


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """Files whose answers tell which of them answered, already in the cache."""
    from tests.support import models
    from tests.support.inprocess import prepare_all

    folder = tmp_path_factory.mktemp("numbered")
    for number in (1, 2, 3):
        models.numbered(folder / f"{number}/model.keras", number)
    prepare_all(folder)

    def put(number, target):
        target.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / f"{number}/model.keras", target / "model.keras")

    return put
