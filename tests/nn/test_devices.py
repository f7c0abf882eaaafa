"""The CPU stands in for GPU 1 of a machine whose current device is another."""

import copy
import threading
from contextlib import contextmanager
from functools import partial

import paddle
import pytest
from helpers import assert_same, images, small_foundation, small_vit
from wrapt import FunctionWrapper

import paddle_fused_vit as pfv
from paddle_fused_vit.nn import custody, devices


@pytest.fixture
def current(monkeypatch):
    """Its last item is the current GPU."""
    stack = [0]

    @contextmanager
    def guard(gpu):
        stack.append(gpu)
        try:
            yield
        finally:
            stack.pop()

    monkeypatch.setattr(devices, "_has_several_gpus", lambda: True)
    monkeypatch.setattr(devices, "gpu_of", lambda tensor: 1)
    monkeypatch.setattr(devices, "_make_current", guard)
    return stack


def tokens():
    return paddle.ones([2, 17, 48], "float16")


def half_images(size=32):
    return images(size=size).astype("float16")


def dropped():
    model = pfv.fuse(small_vit())
    model.drop_float_weights()
    return model


def one_block():
    with pytest.warns(UserWarning, match="one by one"):
        return pfv.fuse(small_vit().blocks[0])


CALLS = {
    "forward": (lambda: pfv.fuse(small_vit()), half_images),
    "features": (lambda: pfv.fuse(small_vit()).forward_features, half_images),
    "tokens": (lambda: pfv.fuse(small_vit()).forward_tokens, half_images),
    "intermediates": (lambda: partial(pfv.fuse(small_vit()).forward_intermediates, indices=2), half_images),
    "another size": (lambda: pfv.fuse(small_foundation()), lambda: half_images(43)),
    "dropped": (dropped, half_images),
    "patch_embed": (lambda: pfv.fuse(small_vit()).patch_embed, half_images),
    "block": (lambda: pfv.fuse(small_vit()).blocks[0], tokens),
    "blockwise": (one_block, tokens),
    "ops": (lambda: partial(pfv.ops.layer_norm, weight=paddle.ones([48])), tokens),
}


@pytest.mark.parametrize("name", CALLS)
def test_stock_ops_run_on_the_weights_gpu(monkeypatch, current, name):
    call, x = (make() for make in CALLS[name])
    seen = []

    def watch(op, _, args, kwargs):
        seen.append(current[-1])
        return op(*args, **kwargs)

    for owner, op in ((paddle.Tensor, "astype"), (paddle.nn.functional, "linear"), (paddle, "eye")):
        monkeypatch.setattr(owner, op, FunctionWrapper(getattr(owner, op), watch))
    call(x)
    assert set(seen) == {1} and current == [0]


def test_the_gpu_goes_back_after_an_error_and_no_seal_breaks(current):
    model = pfv.fuse(small_vit())
    model(images())
    before = custody._broken_seals
    with pytest.raises(ValueError, match="takes 32x32 images"):
        model(images(size=40))
    assert current == [0] and custody._broken_seals == before


def test_paddles_own_guard_takes_the_gpu(monkeypatch):
    place, expected = paddle.CPUPlace(), paddle.base.framework._current_expected_place_
    monkeypatch.setattr(paddle, "CUDAPlace", {1: place}.get)
    with devices._make_current(1):
        assert expected() is place
    assert expected() is not place


def test_no_thread_switches_the_gpu_while_another_runs(current):
    model, x = pfv.fuse(small_vit()), images()
    other = threading.Thread(target=model, args=[x])
    with devices.on_device_of(x):
        other.start()
        other.join(0.3)
        assert other.is_alive() and current == [0, 1]
    other.join()


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_with_several_gpus(current, full_graph):
    fused = pfv.fuse(small_vit())
    assert_same(paddle.jit.to_static(copy.deepcopy(fused), full_graph=full_graph)(images()), fused(images()), atol=1e-5)
