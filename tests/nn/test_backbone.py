"""A fused model as a backbone: results in between, parts that can be called, hooks, and any image size."""

import copy
import pickle
import weakref
from dataclasses import replace

import numpy as np
import paddle
import pytest
from helpers import SMALL, assert_same, images, python, small_cae, small_foundation, small_vit
from paddle import nn
from paddle.static import InputSpec
from samples import small

import paddle_fused_vit as pfv
from paddle_fused_vit.nn import any_size

BATCHES = [InputSpec([None, 3, 32, 32], "float32")]
MODELS = {
    "vit": lambda: small_vit(depth=3),
    "clip": lambda: small_foundation(depth=3),
    "cae": lambda: small_cae(depth=3, use_rel_pos_bias=True, use_shared_rel_pos_bias=True),
}


def streams_of(stock, x):
    seen = []
    hooks = [block.register_forward_post_hook(lambda _, __, out: seen.append(out)) for block in stock.blocks]
    stock(x)
    for hook in hooks:
        hook.remove()
    return seen


class Segmenter(nn.Layer):
    """Runs a ViT's parts by itself, as written for the stock model."""

    def __init__(self, vit):
        super().__init__()
        self.vit = vit

    def forward(self, x):
        vit = self.vit
        x = vit.patch_embed(x)
        x = x[0] if isinstance(x, tuple) else x
        x = paddle.concat([vit.cls_token.expand([paddle.shape(x)[0], -1, -1]), x], 1) + vit.pos_embed
        x = vit.pos_drop(vit.ln_pre(x) if hasattr(vit, "ln_pre") else x)
        shared = getattr(vit, "rel_pos_bias", None)
        for block in vit.blocks:
            x = block(x) if shared is None else block(x, rel_pos_bias=shared())
        return vit.norm(x)


class Taps(nn.Layer):
    def __init__(self, vit):
        super().__init__()
        self.vit = vit

    def forward(self, x):
        return self.vit.forward_intermediates(x, [2, 0], norm=True)


@pytest.fixture
def op_calls(monkeypatch):
    calls, run_op = [], paddle._C_ops._run_custom_op
    monkeypatch.setattr(
        paddle._C_ops, "_run_custom_op", lambda name, *rest: (calls.append(name), run_op(name, *rest))[1]
    )
    return lambda: calls.count("fused_vit_program")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("indices", "blocks"), [([0, 2], [0, 2]), (2, [1, 2]), ((-1, 1, 1), [2, 1, 1]), (np.array([1]), [1])]
)
def test_intermediates_come_from_one_call(op_calls, name, indices, blocks):
    stock = MODELS[name]()
    fused, streams = pfv.fuse(stock), streams_of(stock, images())
    for norm in (False, True):
        for result, block in zip(fused.forward_intermediates(images(), indices, norm), blocks, strict=True):
            assert_same(result, stock.norm(streams[block]) if norm else streams[block])
    assert op_calls() == 2


@pytest.mark.parametrize("indices", [[], [3], [-4], 0, 4])
def test_blocks_that_the_model_lacks(indices):
    with pytest.raises(ValueError, match="3 blocks"):
        pfv.fuse(MODELS["vit"]()).forward_intermediates(images(), indices)


def test_intermediates_of_a_long_batch_in_16_bits():
    fused = pfv.fuse(MODELS["vit"]())
    x = images(9).astype("float16")
    expected = fused.forward_intermediates(x, 2)
    fused._flops = 1e11  # so that it goes in parts
    for result, whole in zip(fused.forward_intermediates(x, 2), expected, strict=True):
        assert result.dtype == paddle.float16
        assert_same(result, whole, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_loop_over_the_parts(name):
    stock = Segmenter(MODELS[name]())
    fused = pfv.fuse(stock)
    assert_same(fused(images()), stock(images()))


def test_a_foundation_models_patch_embed_pads_and_gives_its_grid():
    stock, x = small_foundation(), images(size=(21, 40))
    (patches, grid), (expected, expected_grid) = pfv.fuse(stock).patch_embed(x), stock.patch_embed(x)
    assert_same(patches, expected)
    assert grid == expected_grid


def test_a_block_takes_its_own_models_shared_bias_and_no_other():
    x = paddle.ones([1, 17, 48])
    with pytest.raises(ValueError, match=r"Pass rel_pos_bias=model.rel_pos_bias\(\)"):
        pfv.fuse(MODELS["cae"]()).blocks[0](x)
    with pytest.raises(ValueError, match="takes no rel_pos_bias"):
        pfv.fuse(small_vit()).blocks[0](x, paddle.ones([3, 17, 17]))
    with pytest.raises(ValueError, match=r"takes \[batch, tokens, 48\] with these weights, but got \[1, 17, 47\]"):
        pfv.fuse(small_vit()).blocks[0](x[:, :, 1:])


@pytest.mark.parametrize("precision", ["auto", "int8"])
@pytest.mark.parametrize("wrapper", [Taps, Segmenter])
def test_in_graphs(tmp_path, wrapper, precision):
    fused = wrapper(pfv.fuse(MODELS["cae"](), precision))
    paddle.jit.save(copy.deepcopy(fused), str(tmp_path / "model"), BATCHES)
    graphs = [paddle.jit.to_static(copy.deepcopy(fused), full_graph=full) for full in (True, False)]
    for graph in (*graphs, paddle.jit.load(str(tmp_path / "model"))):
        for batch in (1, 4):
            assert_same(tuple(graph(images(batch))), tuple(fused(images(batch))), atol=1e-5)
    with pytest.raises(ValueError, match="only Paddle can run|outputs"):
        pfv.load(tmp_path / "model")


def test_one_block_can_be_traced():
    stock, x = small_vit(), paddle.randn([2, 17, 48])
    assert_same(paddle.jit.to_static(pfv.fuse(stock).blocks[0], full_graph=True)(x), stock.blocks[0](x))


def test_a_wrappers_own_reference_to_a_block_stays_that_block():
    stock = Taps(MODELS["vit"]())
    stock.last = stock.vit.blocks[2]
    fused = pfv.fuse(stock)
    assert fused.last is fused.vit.blocks[2]


def test_a_write_shows_in_every_slice():
    stock = MODELS["vit"]()
    fused, x = pfv.fuse(stock), paddle.randn([2, 17, 48])
    for _ in range(2):
        assert_same(fused(images()), stock(images()))
        assert_same(fused.blocks[1](x), stock.blocks[1](x))
        assert_same(fused.forward_intermediates(images(), [1])[0], streams_of(stock, images())[1])
        for model in (stock, fused):
            with paddle.no_grad():
                model.blocks[1].mlp.fc1.weight[3, 4] += 1


def test_slices_run_after_drop_float_weights():
    stock, x = MODELS["clip"](), paddle.randn([2, 17, 48])
    fused = pfv.fuse(stock)
    fused.drop_float_weights()
    assert_same(fused.blocks[1](x), stock.blocks[1](x))
    assert_same(fused.norm(x), stock.norm(x))
    assert_same(fused.patch_embed(images())[0], stock.patch_embed(images())[0])
    assert_same(fused.forward_intermediates(images(), 2)[0], streams_of(stock, images())[1])
    with pytest.raises(RuntimeError, match="can only be called"):
        copy.deepcopy(fused.blocks[0])


def test_slices_share_the_packed_weights():
    code = """
import paddle, paddle_fused_vit as pfv
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096e-6
model, x = pfv.FusedVisionTransformer(32, depth=6, class_num=0), paddle.ones([1, 3, 32, 32])
with paddle.no_grad():
    tokens, before = model.forward_tokens(x), resident()
    model(x), model.forward_intermediates(x, [1, 5]), [block(tokens) for block in model.blocks]
print(resident() - before)
"""
    assert float(python(code).stdout) < 20  # one block is 28 MB


def test_a_model_is_freed_without_the_collector():
    fused = pfv.fuse(small_vit())
    fused.blocks[0](fused.forward_tokens(images()))
    gone = [weakref.ref(fused), weakref.ref(fused.blocks[0])]
    del fused
    assert [reference() for reference in gone] == [None, None]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("run", ["eager", "bytecode", "full graph"])
def test_hooks_on_blocks_run(op_calls, name, run):
    stock = MODELS[name]()
    fused = pfv.fuse(stock)
    if run == "bytecode":
        fused = paddle.jit.to_static(fused, full_graph=False)
        fused(images())
    hooks = []
    for model in (stock, fused):
        hooks.append(model.blocks[0].register_forward_pre_hook(lambda _, inputs: (inputs[0] * 0.5,)))
        hooks.append(model.blocks[2].register_forward_post_hook(lambda _, __, out: out.flip(1)))
    if run == "full graph":
        fused = paddle.jit.to_static(fused, full_graph=True)
    assert_same(fused(images()), stock(images()))
    if run == "eager":
        assert_same(fused.forward_intermediates(images(), [1], True)[0], stock.norm(streams_of(stock, images())[1]))
        with pytest.raises(ValueError, match="blocks.0: it has a forward hook"):
            pfv.load(fused)
        for hook in hooks:
            hook.remove()
        before = op_calls()
        assert_same(fused(images()), stock(images()))
        assert op_calls() == before + 1


@pytest.mark.parametrize("antialias", [False, True])
def test_dynamic_img_size_equals_loading_at_that_size(tmp_path, antialias):
    vit = small()
    vit = vit._replace(spec=replace(vit.spec, antialias_positions=antialias))
    model = pfv.load(vit, dynamic_img_size=True)
    paddle.jit.save(copy.deepcopy(model), str(tmp_path / "model"), [InputSpec([None, 3, None, None], "float32")])
    loaded = paddle.jit.load(str(tmp_path / "model"))
    predictor = paddle.inference.create_predictor(
        paddle.inference.Config(str(tmp_path / "model.json"), str(tmp_path / "model.pdiparams"))
    )
    for size in ((32, 32), (64, 48), (16, 24), (8, 101)):
        x, fixed = images(size=size), pfv.load(vit, img_size=size)
        for result in (model(x), model(x), loaded(x), predictor.run([x])[0]):
            assert_same(result, fixed(x))
        assert_same(model.forward_intermediates(x, 2)[0], fixed.forward_intermediates(x, 2)[0])


def test_dynamic_img_size_wherever_a_model_is_made():
    x, stock = images(size=(48, 16)), small_vit()
    expected = pfv.load(stock, img_size=(48, 16))(x)
    for model in (
        pfv.fuse(stock, dynamic_img_size=True),
        pickle.loads(pickle.dumps(pfv.fuse(pfv.fuse(stock), dynamic_img_size=True))),
        pfv.FusedVisionTransformer(**SMALL, dynamic_img_size=True),
        pfv.Fused_ViT_base_patch16_224(**SMALL, epsilon=1e-5, dynamic_img_size=True),
    ):
        model.set_state_dict(stock.state_dict())
        model.head = model.head
        assert_same(model(x), expected)
        assert model.patch_embed(x).shape == [3, 12, 48]
    with pytest.raises(ValueError, match="relative position bias is for 32x32"):
        pfv.fuse(MODELS["cae"](), dynamic_img_size=True)


def test_resampled_positions_are_kept_until_the_table_changes(monkeypatch):
    model, x, made = pfv.fuse(small_vit(4), dynamic_img_size=True), images(size=40), []
    resample = any_size._resample
    monkeypatch.setattr(any_size, "_resample", lambda *given: (made.append(1), resample(*given))[1])
    before = model(x)
    assert_same(model(x), before, atol=0)
    assert len(made) == 1
    paddle.assign(np.ones((1, 17, 48), np.float32) * np.arange(48, dtype=np.float32), model.pos_embed)
    assert_same(model(x), pfv.load(model, img_size=40)(x))
    assert len(made) == 2
    for parameter in model.parameters():
        parameter.stop_gradient = parameter is not model.pos_embed
    with pytest.raises(NotImplementedError, match="is for inference"):
        model(x).sum().backward()
