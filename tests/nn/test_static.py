import copy
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import assert_same, images, python, small_cae, small_foundation, small_vit
from paddle.static import InputSpec

import paddle_fused_vit as pfv

DYNAMIC_BATCH = [InputSpec([None, 3, 32, 32], "float32")]
FIXTURES = Path(__file__).parents[1] / "fixtures"

RUN_SAVED = """
import sys, numpy as np, paddle, paddle_fused_vit as pfv
pfv.register()
path, x = sys.argv[1], np.load(sys.argv[2])
np.save(path + "-jit.npy", paddle.jit.load(path)(paddle.to_tensor(x)).numpy())
config = paddle.inference.Config(path + ".json", path + ".pdiparams")
np.save(path + "-inference.npy", paddle.inference.create_predictor(config).run([paddle.to_tensor(x)])[0].numpy())
"""


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_to_static(full_graph, precision):
    fused = pfv.fuse(small_vit(), precision)
    traced = paddle.jit.to_static(copy.deepcopy(fused), full_graph=full_graph)
    for seed, batch in enumerate((1, 5, 5)):
        for model in (fused, traced):
            model.set_state_dict(small_vit(seed).state_dict())
        assert_same(traced(images(batch)), fused(images(batch)), atol=1e-5)


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_at_another_size(full_graph):
    stock, x = small_foundation(return_embed=True, return_mean_embed=True), images(size=(24, 43))
    assert_same(paddle.jit.to_static(pfv.fuse(stock), full_graph=full_graph)(x), stock(x))


@pytest.mark.parametrize("options", [{}, {"return_embed": True}, {"return_embed": True, "return_mean_embed": True}])
def test_saved_with_an_open_height_and_width(tmp_path, options):
    stock = small_foundation(**options)
    paddle.jit.save(pfv.fuse(stock), str(tmp_path / "model"), [InputSpec([None, 3, None, None], "float32")])
    loaded = paddle.jit.load(str(tmp_path / "model"))
    config = paddle.inference.Config(str(tmp_path / "model.json"), str(tmp_path / "model.pdiparams"))
    predictor = paddle.inference.create_predictor(config)
    for x in (images(size=size) for size in (32, 34, (16, 64), (32, 33), (9, 70))):
        for result in (loaded(x), predictor.run([x])[0]):
            assert_same(result, stock(x))


def test_saved_at_one_other_size_that_is_padded(tmp_path):
    stock, x = small_foundation(), images(size=(34, 20))
    paddle.jit.save(pfv.fuse(stock), str(tmp_path / "model"), [InputSpec([None, 3, 34, 20], "float32")])
    np.save(tmp_path / "x.npy", x.numpy())
    python(RUN_SAVED, tmp_path / "model", tmp_path / "x.npy")
    for engine in ("jit", "inference"):
        assert_same(np.load(tmp_path / f"model-{engine}.npy"), stock(x))


def test_the_old_kind_of_graph_is_refused_by_its_flag(tmp_path):
    code = """import sys, paddle, paddle_fused_vit as pfv
paddle.jit.save(pfv.FusedVisionTransformer(32, depth=1), sys.argv[1], [paddle.static.InputSpec([None, 3, 32, 32])])"""
    errors = python(code, tmp_path / "model", check=False, FLAGS_enable_pir_api="0").stderr
    assert "RuntimeError: The fused ops can't go into a graph of Paddle's old kind" in errors


def test_a_saved_quantised_model_is_balanced_too(tmp_path):
    stock, errors = small_vit(), []
    for factor in (1, 1e6):
        norm, product = stock.blocks[0].norm2, stock.blocks[0].mlp.fc1
        with paddle.no_grad():
            norm.weight[5], norm.bias[5] = norm.weight[5] * factor, norm.bias[5] * factor
            product.weight[5] = product.weight[5] / factor
        paddle.jit.save(pfv.fuse(stock, "int8"), str(tmp_path / "model"), DYNAMIC_BATCH)
        errors.append(np.linalg.norm((paddle.jit.load(str(tmp_path / "model"))(images()) - stock(images())).numpy()))
    assert errors[1] <= 2 * errors[0]


def test_errors_in_a_static_graph():
    traced = paddle.jit.to_static(pfv.fuse(small_vit()), full_graph=True)
    with pytest.raises(ValueError, match="takes 32x32 images, but got 40x40"):
        traced(images(size=40))
    traced.train()
    with pytest.raises(NotImplementedError, match="is for inference"):
        traced(images()).sum().backward()


@pytest.mark.parametrize(
    "build",
    [
        lambda: small_cae(use_rel_pos_bias=True),
        lambda: small_foundation(img_size=16, return_embed=True),
        small_foundation,
    ],
)
def test_saved_model_runs_in_a_fresh_process_on_another_instruction_set(tmp_path, build):
    stock = build()
    paddle.jit.save(pfv.fuse(stock), str(tmp_path / "model"), DYNAMIC_BATCH)
    np.save(tmp_path / "x.npy", images(5).numpy())
    python(RUN_SAVED, tmp_path / "model", tmp_path / "x.npy", FUSED_VIT_ISA="portable")
    for engine in ("jit", "inference"):
        assert_same(np.load(tmp_path / f"model-{engine}.npy"), stock(images(5)))


@pytest.mark.parametrize(("precision", "share"), [("fp32", 1.01), ("int8", 0.3), ("weight_only_int4", 0.2)])
def test_paddleclas_export_sequence_saves_the_new_weights(tmp_path, precision, share):
    fused, new = pfv.fuse(small_vit(embed_dim=192), precision), small_vit(7, embed_dim=192)
    fused(images())
    exported = paddle.nn.Sequential(copy.deepcopy(fused), paddle.nn.Softmax())
    exported[0].set_dict(new.state_dict())
    exported.eval()
    paddle.jit.save(
        paddle.jit.to_static(exported, input_spec=DYNAMIC_BATCH, full_graph=True), str(tmp_path / "inference")
    )
    expected = paddle.nn.functional.softmax(pfv.fuse(new, precision)(images()))
    assert_same(paddle.jit.load(str(tmp_path / "inference"))(images()), expected, 0, 1e-6)
    assert (tmp_path / "inference.pdiparams").stat().st_size < share * sum(
        4 * np.prod(p.shape) for p in new.parameters()
    )
    assert exported[0].state_dict().keys() == new.state_dict().keys()


def test_a_later_format_is_a_clear_error(tmp_path):
    paddle.jit.save(pfv.fuse(small_vit()), str(tmp_path / "model"), DYNAMIC_BATCH)
    program = tmp_path / "model.json"
    program.write_text(program.read_text().replace("format=2", "format=7"))
    with pytest.raises(ValueError, match="in format 7, but .* reads format 2. Upgrade"):
        paddle.jit.load(str(tmp_path / "model"))(images())


@pytest.mark.parametrize(("precision", "bound"), [("auto", 1e-3), ("int8", 0.05), ("weight_only_int4", 0.02)])
def test_models_saved_in_format_1(precision, bound):
    pfv.register()
    stored = np.load(FIXTURES / "format1/expected.npz")
    result = paddle.jit.load(str(FIXTURES / "format1" / precision))(paddle.to_tensor(stored["images"]))
    assert_same(result, stored[precision], 0, bound)


@pytest.mark.parametrize("name", ["distilled", "cae", "clip", "ops"])
def test_every_option_of_format_1(name):
    pfv.register()
    stored, path = np.load(FIXTURES / "format1/options.npz"), FIXTURES / "format1" / name
    x = paddle.to_tensor(stored["tokens" if name == "ops" else "images"])
    predictor = paddle.inference.create_predictor(paddle.inference.Config(f"{path}.json", f"{path}.pdiparams"))
    assert_same(paddle.jit.load(str(path))(x), stored[name])
    assert_same(predictor.run([x])[0], stored[name])
    if name != "ops":
        assert_same(pfv.load(path, img_size=16)(x), stored[name])


def test_two_quantised_models_in_one_graph(tmp_path):
    class Pair(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.left, self.right = small_vit(1), small_vit(2)

        def forward(self, x):
            return self.left(x) - self.right(x)

    pair = pfv.fuse(Pair(), "int8")
    paddle.jit.save(copy.deepcopy(pair), str(tmp_path / "pair"), DYNAMIC_BATCH)
    assert_same(paddle.jit.load(str(tmp_path / "pair"))(images()), pair(images()), atol=1e-5)


def test_one_model_saved_in_two_quantised_precisions(tmp_path):
    model = small_vit()
    for precision in ("weight_only_int4", "int8"):
        model = pfv.fuse(model, precision)
        paddle.jit.save(model, str(tmp_path / precision), DYNAMIC_BATCH)
        assert_same(
            paddle.jit.load(str(tmp_path / precision))(images()), pfv.fuse(small_vit(), precision)(images()), 0, 1e-6
        )
    with pytest.raises(AttributeError):
        model.precision = "fp32"  # a traced graph would not follow
    assert_same(pfv.load(paddle.jit.to_static(model, full_graph=True))(images()), small_vit()(images()))
    with pytest.raises(ValueError, match="Fuse it first"):
        pfv.fuse(paddle.jit.to_static(small_vit(), full_graph=True))
