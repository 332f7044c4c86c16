import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before fusee is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if patience := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # httpcore2 hands it to epoll, which counts 31 bits of ms
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(patience), 2**31 // 1000))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """Never the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache") / "fusee"
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def on_cpu(monkeypatch):
    """Take the CPU path even where there is a GPU."""
    monkeypatch.setattr("fusee.startup.find_target", lambda: None)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("llama"), "llama")
