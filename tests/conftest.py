import os

import pytest

# The hub's client waits with epoll, which raises for a timeout of more than 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 2_000_000:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "2000000"


def pytest_addoption(parser):
    kinds = ("cpu", "emulated-cpu", "emulated-gpu", "gpu", "rehearsal")
    parser.addoption("--target", choices=kinds, default="cpu", help="where tests/core runs")
    parser.addoption("--build-folder", default="build/emulated", help="the core for every target but cpu")
    parser.addoption("--photos", help="a folder to hold the precisions' bounds on, in the place of two photographs")
    parser.addoption("--fuzz-rounds", type=int, default=200, help="damaged inputs for each reader")


@pytest.fixture
def fuzz_rounds(request):
    return request.config.getoption("fuzz_rounds")
