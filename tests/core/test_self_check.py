"""A CPU kernel gives no answer before it has agreed with the portable one. Only software can be made faulty."""

import subprocess
import sys
from pathlib import Path

import pytest

CHOOSE_AND_RUN = """
import sys
from dataclasses import replace
from targets import emulated_state, find_targets, CPU, HostMemory, Target
from test_encoder import PLAIN, Readout, check, images_for
sys.path.insert(0, sys.argv[1])
import _emulated as core
emulated_state(core).faulty = int(sys.argv[3])
print(*core.choose(sys.argv[2]))
if sys.argv[3] == "1":
    check(Target(core, HostMemory(), CPU, sys.argv[2].replace("auto", "fp32")), PLAIN, Readout(), images_for(PLAIN, 1))
    core.choose(sys.argv[2])
"""


def choose(config, precision, faulty):
    command = [sys.executable, "-c", CHOOSE_AND_RUN, config.getoption("build_folder"), precision, str(int(faulty))]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True)


def test_a_sound_tile_unit_is_used_in_silence(pytestconfig):
    result = choose(pytestconfig, "auto", faulty=False)
    assert (result.stdout, result.stderr) == ("bf16x3 amx\n", "")


@pytest.mark.parametrize(
    ("precision", "failed", "instead"),
    [("auto", "bf16x3", "fp32 avx512-paired"), ("int8", "int8", "int8 avx512-vnni-paired")],
)
def test_a_faulty_one_gives_way_to_the_next_kernel_and_is_named_once(pytestconfig, precision, failed, instead):
    result = choose(pytestconfig, precision, faulty=True)
    assert result.stdout == f"{instead}\n"
    assert result.stderr.count(f"the amx kernels failed their self-check in {failed},") == 1
