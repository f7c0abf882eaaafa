import copy
import gc
import pickle
import signal

import numpy as np
import paddle
import pytest
from helpers import SMALL, assert_same, images, python, small_cae, small_vit
from paddle import nn

import paddle_fused_vit as pfv


def test_a_copy_has_weights_of_its_own():
    fused = pfv.fuse(small_vit())
    before, twin = fused(images()), copy.deepcopy(fused)
    twin.set_state_dict(small_vit(9).state_dict())
    assert_same(twin(images()), small_vit(9)(images()))
    assert_same(fused(images()), before, 0, 0)


def test_new_models_at_old_addresses():
    for seed in range(5):
        model = pfv.FusedVisionTransformer(**SMALL)
        model.set_state_dict(small_vit(seed).state_dict())
        assert_same(model(images()), small_vit(seed)(images()))
        del model
        gc.collect()


def test_state_dict_round_trips_through_a_file(tmp_path):
    paddle.save(pfv.fuse(small_vit(3)).state_dict(), str(tmp_path / "a.pdparams"))
    for model in (small_vit(), pfv.FusedVisionTransformer(**SMALL)):
        assert model.set_state_dict(paddle.load(str(tmp_path / "a.pdparams"))) == ([], [])
        assert_same(model(images()), small_vit(3)(images()))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_to(dtype):
    stock = small_cae(use_rel_pos_bias=True)
    fused = pfv.fuse(stock)
    fused(images())
    fused.to(device="cpu", dtype=dtype)
    assert fused.blocks[0].attn.qkv.weight.dtype == getattr(paddle, dtype)
    assert_same(fused(images()), stock(images()), atol=0.1)


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("wanted", ["input", "pos_embed", "norm.bias"])
def test_backward_through_the_encoder_raises(mode, wanted):
    fused, x = pfv.fuse(small_vit()), images()
    getattr(fused, mode)()
    for parameter in fused.parameters():
        parameter.stop_gradient = True
    (x if wanted == "input" else fused.state_dict()[wanted]).stop_gradient = False
    with pytest.raises(NotImplementedError, match="is for inference"):
        fused(x).sum().backward()


def test_a_head_trains_on_a_frozen_encoder():
    stock = small_vit()
    for name, parameter in stock.named_parameters():
        parameter.trainable = name.startswith("head.")
    fused = pfv.fuse(stock)
    for model in (stock, fused):
        (model(images()) ** 2).mean().backward()
        paddle.optimizer.SGD(0.1, model.parameters()).step()
    assert_same(fused.head.weight.grad, stock.head.weight.grad)
    assert_same(fused(images()), stock(images()))


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ([3, 32, 32], "float32", r"4 dimensions.*but got 3: \[3, 32, 32\].*unsqueeze"),
        ([], "float32", "4 dimensions"),
        ([1, 3, 40, 32], "float32", "takes 32x32 images, but got 40x32"),
        ([1, 32, 32, 3], "float32", "3 channels, but got 32.*transpose"),
        ([1, 3, 32, 32], "float64", "float32, float16 or bfloat16, but got float64"),
        ([1, 3, 32, 32], "uint8", "but got uint8"),
    ],
)
def test_bad_input(shape, dtype, message):
    with pytest.raises(ValueError, match=message):
        pfv.FusedVisionTransformer(**SMALL)(paddle.zeros(shape, dtype))


def test_other_inputs():
    stock = small_vit()
    fused = pfv.fuse(stock)
    assert fused(images(0)).shape == [0, 10]
    for view in (images(5)[1:4], images().transpose([0, 1, 3, 2]), images(size=64)[:, :, ::2, 1::2]):
        assert_same(fused(view), stock(view))
    with pytest.raises(TypeError, match="but got ndarray"):
        fused(images().numpy())


def test_parts_of_the_encoder_refuse_what_would_have_no_effect():
    fused = pfv.fuse(small_vit())
    for attempt in (
        lambda: fused.blocks[0].attn(images()),
        lambda: fused.norm.register_forward_pre_hook(print),
        lambda: setattr(fused, "pos_drop", nn.ReLU()),
        lambda: fused.blocks[0].attn.register_forward_post_hook(print),
        lambda: setattr(fused.blocks[0].mlp, "act", nn.ReLU()),
        lambda: setattr(fused, "norm", nn.Identity()),
        lambda: delattr(fused.blocks, "1"),
        lambda: setattr(fused.blocks[0], "forward", print),
        lambda: setattr(fused.blocks[0].attn, "scale", 1.0),
        lambda: setattr(fused.blocks[0].attn.qkv, "bias", None),
        lambda: fused.blocks[0].add_parameter("gamma_1", fused.norm.weight),
        lambda: fused.add_sublayer("norm", nn.Identity()),
        lambda: setattr(fused, "forward_features", print),
        lambda: type("Pooled", (pfv.FusedVisionTransformer,), {"forward_features": print}),
        lambda: fused.stop_after("blocks[0]"),
    ):
        with pytest.raises(TypeError, match="runs as one op"):
            attempt()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_drop_float_weights(precision):
    fused = pfv.fuse(small_vit(), precision)
    before = fused(images())
    fused.drop_float_weights()
    gc.collect()
    assert not fused.blocks[0].mlp.fc1.weight._is_initialized()
    assert_same(fused(images()), before, 0, 0)
    assert fused.kernel == pfv.fuse(small_vit(), precision).kernel
    for attempt in (
        lambda: nn.Sequential(fused).state_dict(),
        lambda: fused.set_state_dict(small_vit().state_dict()),
        lambda: fused.norm.bias.set_value(np.ones(48, np.float32)),
        lambda: copy.deepcopy(fused),
        lambda: pickle.dumps(fused),
        lambda: fused.to(dtype="float16"),
        lambda: paddle.jit.to_static(fused, full_graph=True)(images()),
    ):
        with pytest.raises(RuntimeError, match="can only be called"):
            attempt()


def test_a_long_batch_goes_in_parts_that_ctrl_c_can_come_between(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    fused, sizes, run_op = pfv.fuse(small_vit()), [], paddle._C_ops._run_custom_op
    expected = fused(images(200))

    def counting(name, x, *arguments):
        if len(sizes) == 36:
            signal.raise_signal(signal.SIGINT)
        sizes.append(len(x))
        return run_op(name, x, *arguments)

    fused._flops = 1e11
    monkeypatch.setattr(pfv.nn.custom_ops.core, "num_threads", lambda: 2)
    monkeypatch.setattr(paddle._C_ops, "_run_custom_op", counting)
    assert_same(fused(images(200)), expected, 0, 1e-6)
    assert sizes == [6] * 33 + [2]
    with pytest.raises(KeyboardInterrupt):
        fused(images(200))


@pytest.mark.parametrize("nested", [False, True])
def test_summary_counts_what_it_counts_of_the_stock_model(capsys, nested):
    stock = nn.Sequential(small_vit()) if nested else small_vit()
    fused = pfv.fuse(stock)
    assert paddle.summary(fused, (1, 3, 32, 32)) == paddle.summary(stock, (1, 3, 32, 32))
    assert capsys.readouterr().out.count("FusedEncoder") == 1
    assert_same(fused(images()), stock(images()))
    assert paddle.summary(paddle.jit.to_static(fused, full_graph=True), (1, 3, 32, 32))["total_params"] > 50_000


def test_a_thread_with_a_stack_of_64_kib():
    code = """
import threading, paddle, paddle_fused_vit as pfv
model, x = pfv.Fused_DeiT_tiny_patch16_224(depth=1), paddle.ones([1, 3, 224, 224])
threading.stack_size(64 << 10)
threading.Thread(target=lambda: print(list(model(x).shape))).start()
"""
    assert python(code).stdout == "[1, 1000]\n"


def test_data_loader_workers_call_the_model():
    fused = pfv.fuse(small_vit())
    expected = fused(images(4))

    class Features(paddle.io.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return fused(images(4)[index : index + 1])[0].numpy()

    (batch,) = paddle.io.DataLoader(Features(), batch_size=4, num_workers=2, timeout=60)
    assert_same(batch[0] if isinstance(batch, list) else batch, expected)


def test_a_failed_allocation_is_an_error():
    code = """
import resource, paddle, paddle_fused_vit as pfv
pfv.set_num_threads(1)
model, x = pfv.FusedVisionTransformer(depth=4), paddle.zeros([1, 3, 224, 224])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (30 << 20), resource.RLIM_INFINITY))
try:
    model(x)
except MemoryError:
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    print(list(model(x).shape))
"""
    assert python(code).stdout == "[1, 1000]\n"
