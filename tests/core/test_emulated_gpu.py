"""How the CUDA backend uses the device, which only the software model can show."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
from checks import assert_close
from targets import emulated_state
from test_encoder import PLAIN, check, images_for

from paddle_fused_vit.model import reference
from paddle_fused_vit.model.head import Readout
from paddle_fused_vit.model.precision import PRECISIONS
from paddle_fused_vit.model.random_weights import random_weights

AMPERE, TURING, PASCAL, VOLTA, CONSUMER, HOPPER = range(6)


@pytest.fixture
def state(base):
    state = emulated_state(base.core)
    yield state
    state.capturing = state.faulty = 0


def encoder(base, precision, device=AMPERE, spec=PLAIN, kernel=None):
    return replace(base, precision=precision, kernel=kernel, device=device).encoder(spec, random_weights(spec))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_warm_pass_only_queues_work_on_the_callers_stream(base, state, precision):
    model = encoder(base, precision)
    first = model(images_for(PLAIN))
    before = (state.allocations, state.synchronisations, state.default_stream_launches)
    np.testing.assert_array_equal(model(images_for(PLAIN)), first)
    assert (state.allocations, state.synchronisations, state.default_stream_launches) == before


@pytest.mark.parametrize("precision", ["fp16", "bf16x3", "weight_only_int4"])
def test_the_route_that_timing_picks_is_right(base, precision):
    check(replace(base, precision=precision, kernel=None), PLAIN, Readout(), images_for(PLAIN))


def test_a_new_shape_can_be_captured(base, state):
    model, other = encoder(base, "fp16"), encoder(base, "fp16")
    state.capturing = 1  # the software model aborts on any allocation, plain free or wait from here on
    del other
    expected = reference.forward_tokens(PLAIN, random_weights(PLAIN), images_for(PLAIN).astype(np.float64))
    assert_close(replace(base, precision="fp16"), model(images_for(PLAIN)), expected)


def test_int8_avoids_the_version_of_cublaslt_that_gets_it_wrong(base, state):
    before, state.library_version = state.library_version, 130000  # the software model then refuses int8
    try:
        check(replace(base, precision="int8", kernel=None), PLAIN, Readout(), images_for(PLAIN))
    finally:
        state.library_version = before


def test_a_gpu_needs_a_workspace(base):
    images = images_for(PLAIN)
    call = base.core.Call((images.ctypes.data, "float32", images.shape))
    with pytest.raises(ValueError, match="needs a workspace"):
        encoder(base, "fp32").native.run(call, [0])


def test_the_callers_device_stays_current(base, state):
    check(replace(base, precision="fp16", kernel=None, device=VOLTA), PLAIN, Readout(), images_for(PLAIN))
    assert state.current_device == AMPERE


def test_auto(base):
    def auto(dtype, device):
        return base.core.choices("auto", dtype, device)[0][0]

    assert [auto("float32", device) for device in (AMPERE, HOPPER, CONSUMER, TURING)] == [
        "bf16x3",
        "bf16x3",
        "fp32",
        "fp32",
    ]
    assert [auto("float16", TURING), auto("bfloat16", AMPERE), auto("bfloat16", TURING)] == ["fp16", "bf16", "fp32"]


def test_old_cards_are_refused_by_name(base):
    with pytest.raises(ValueError, match="sm_61, but this build needs sm_70"):
        encoder(base, "fp32", PASCAL)
    with pytest.raises(ValueError, match=r"bf16 needs a GPU of sm_80.*sm_75\. Use fp16"):
        encoder(base, "bf16", TURING)


def test_wgmma_is_refused_on_another_card(base):
    with pytest.raises(ValueError, match="cuda-wgmma kernels need sm_90"):
        encoder(base, "fp16", kernel="cuda-wgmma")


def test_a_few_more_rows_are_not_timed_again(base, state):
    model = encoder(base, "fp16")
    model(images_for(PLAIN, 5))
    before = state.synchronisations
    model(images_for(PLAIN, 6))
    assert state.synchronisations == before


def test_a_faulty_device_fails_the_self_check_until_it_is_well(base, state):
    state.faulty = 1
    with pytest.raises(RuntimeError, match="failed their self-check in fp16 on GPU 5"):
        encoder(base, "fp16", HOPPER)
    state.faulty = 0
    encoder(base, "fp16", HOPPER)


def test_a_captured_check_spoils_the_output_once_a_weight_has_changed(base, state):
    class Place(ctypes.Structure):
        _fields_ = (("device", ctypes.c_int), ("stream", ctypes.c_void_p))

    library, place = ctypes.CDLL(base.core.__file__), Place(0, base.memory.stream)
    weights, sums, output = np.ones((2, 3000), np.float32), np.ones(2, np.uint64), np.zeros(300, np.float32)
    raw = [(weight.ctypes.data, "float32", weight.shape) for weight in weights]
    base.core.checksum(raw, sums.ctypes.data)
    total, state.capturing = ctypes.c_uint64(int(sums.sum())), 1
    for changed in (0, 1):
        weights[1, 2500] += changed
        base.core.checksum(raw, sums.ctypes.data, 0, place.stream)
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (sums, output)]
        assert library.fv_spoil_if_changed(pointers[0], 2, total, pointers[1], ctypes.c_int64(300), place) == 0
        assert np.isnan(output).sum() == 300 * changed


def test_another_major_version_of_cuda_gets_the_command_that_rebuilds(base):
    library = ctypes.CDLL(base.core.__file__)
    library.fv_last_error.restype = ctypes.c_char_p
    assert library.fv_require_cuda(12) == 0
    assert library.fv_require_cuda(11) != 0
    assert (
        b"with CUDA 11, but paddle_fused_vit with CUDA 12. Put nvcc 11 on the PATH. Rebuild" in library.fv_last_error()
    )
