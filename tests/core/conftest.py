from functools import cache

import pytest
from targets import find_targets


@cache
def _targets(config):
    return find_targets(config.getoption("target"), config.getoption("build_folder"))


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", _targets(metafunc.config), ids=str)


def pytest_ignore_collect(collection_path, config):
    only_for = {
        "test_cpu.py": ("cpu",),
        "test_program_text.py": ("cpu", "emulated-cpu"),
        "test_scaling.py": ("cpu", "emulated-cpu"),
        "test_self_check.py": ("emulated-cpu",),
        "test_real_gpu.py": ("gpu",),
        "test_emulated_gpu.py": ("emulated-gpu",),
        "test_emulated_traffic.py": ("emulated-gpu",),
    }
    return (
        True
        if config.getoption("target") not in only_for.get(collection_path.name, [config.getoption("target")])
        else None
    )


@pytest.fixture
def base(request):
    """The first target, for tests that choose their own precision."""
    return _targets(request.config)[0]


@pytest.fixture
def emulated(request):
    """Software models are a thousand times slower, so they get fewer and smaller cases."""
    return request.config.getoption("target") not in ("cpu", "gpu")


@pytest.fixture
def set_threads(base):
    before = base.core.num_threads()
    yield base.core.set_num_threads
    base.core.set_num_threads(before)
