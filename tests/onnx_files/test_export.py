import shutil

import numpy as np
import onnx
import onnxruntime
import openvino
import paddle
import pytest
from helpers import SMALL, small_vit, zoo_module
from samples import PHOTOS, VIT_BASE, noise, small

import paddle_fused_vit as pfv
from paddle_fused_vit import sources
from paddle_fused_vit.model import families, reference
from paddle_fused_vit.model.arrays import relative_error
from paddle_fused_vit.model.quantized import rotation
from paddle_fused_vit.model.random_weights import random_weights
from paddle_fused_vit.model.spec import ViT
from paddle_fused_vit.onnx import analysis, export, graph
from paddle_fused_vit.onnx.options import OUTPUTS
from paddle_fused_vit.predict.images import prepare

FAMILIES = {
    "plain": small(),
    "no qkv bias": small("ViT_small_patch16_224", class_num=0),
    "distilled": small("DeiT_tiny_distilled_patch16_224"),
    "clip": small("CLIP_vit_base_patch16_224", activation="quick_gelu"),
    "tokens": small("CLIP_vit_base_patch32_224", return_embed=True),
    "shitu": small("CLIP_vit_base_patch16_224", return_embed=True, return_mean_embed=True),
    "beit": small("BEiTv2_vit_base_patch16_224"),
    "cae": small("cae_base_patch16_224", use_shared_rel_pos_bias=True, use_abs_pos_emb=False),
    "fc_norm head": small("MAE_vit_huge_patch14"),
    "aesthetic": small(families.AESTHETIC),
}


def run(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"images": x})


@pytest.mark.parametrize("family", FAMILIES)
def test_on_both_runtimes_at_several_batches(tmp_path, family):
    vit = FAMILIES[family]
    path = pfv.export_onnx(vit, tmp_path / "a.onnx")
    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for x in map(noise, (1, 3, 17)):
        for result in (run(path, x)[0], compiled(x)[0]):
            np.testing.assert_allclose(result, reference.forward(*vit, x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("target", "precision", "bound"),
    [
        ("minimal", "fp32", 1e-4),
        ("onnxruntime", "fp32", 1e-4),
        ("onnxruntime", "fp16", 1e-2),
        ("standard", "fp16", 1e-2),
        ("standard", "int8", 0.08),
        ("onnxruntime", "int8", 0.08),
    ],
)
def test_targets_and_precisions(tmp_path, family, target, precision, bound):
    vit, x = FAMILIES[family], noise(3)
    path = pfv.export_onnx(
        vit, tmp_path / "a.onnx", precision=precision, target=target, batch_size=3 if target == "minimal" else None
    )
    assert relative_error(run(path, x)[0], reference.forward(*vit, x)) < bound
    ops = analysis.histogram(onnx.load(path))
    assert target != "onnxruntime" or ops["MultiHeadAttention"] == 2
    assert ("MatMulInteger" in ops) == (precision == "int8")


@pytest.mark.parametrize("output", ["logits", "tokens"])
def test_int8_on_openvino_with_as_many_tokens_as_channels(tmp_path, output):
    vit, x = small(img_size=(8, 8 * 47)), np.random.default_rng(0).standard_normal((2, 3, 8, 8 * 47), np.float32)
    path = pfv.export_onnx(vit, tmp_path / "a.onnx", precision="int8", outputs=output)
    expected = (reference.forward if output == "logits" else reference.forward_tokens)(*vit, x)
    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert relative_error(compiled(x)[0], expected) < 0.08


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_one_channels_scale_does_not_matter(tmp_path, precision):
    (spec, weights), x = small(), noise(3)
    weights, errors = {name: array.copy() for name, array in weights.items()}, []
    for factor in (1, 1e6):
        weights["blocks.0.norm1.weight"][5] *= factor
        weights["blocks.0.norm1.bias"][5] *= factor
        weights["blocks.0.attn.qkv.weight"][5] /= factor
        path = pfv.export_onnx(ViT(spec, weights), tmp_path / "a.onnx", precision=precision)
        errors.append(relative_error(run(path, x)[0], reference.forward(spec, weights, x)))
    assert errors[1] <= 2 * errors[0]


def test_int8_products_cannot_saturate_in_16_bits(tmp_path):
    model = onnx.load(pfv.export_onnx(small(), tmp_path / "a.onnx", precision="int8"))
    codes = [
        onnx.numpy_helper.to_array(tensor).astype(int)
        for tensor in model.graph.initializer
        if tensor.data_type == onnx.TensorProto.INT8
    ]
    assert max(np.abs(weight[::2] + weight[1::2]).max() for weight in codes) * 255 < 2**15
    np.testing.assert_allclose(rotation() @ rotation().T, np.eye(64))


def test_outputs(tmp_path):
    vit, x = small(), noise(2)
    session = onnxruntime.InferenceSession(pfv.export_onnx(vit, tmp_path / "a.onnx"))
    assert [(entry.name, entry.shape) for entry in session.get_outputs()] == [
        ("logits", ["batch", 10]),
        ("features", ["batch", 48]),
    ]
    logits, features, probabilities, tokens = run(pfv.export_onnx(vit, tmp_path / "a.onnx", outputs=OUTPUTS), x)
    np.testing.assert_allclose(tokens, reference.forward_tokens(*vit, x), atol=1e-4)
    np.testing.assert_array_equal(features, tokens[:, 0])
    np.testing.assert_allclose(probabilities, reference.softmax(logits), atol=1e-6)


@pytest.mark.parametrize(
    ("target", "precision", "bound"),
    [("standard", "fp32", 1e-5), ("onnxruntime", "fp32", 1e-5), ("minimal", "fp32", 1e-5), ("standard", "int8", 0.05)],
)
def test_blocks_as_outputs(tmp_path, target, precision, bound):
    vit, x, outputs = small(depth=3), noise(1), ["block2_norm", "block0", "logits", "tokens", "block1_norm"]
    path = pfv.export_onnx(vit, tmp_path / "a.onnx", precision=precision, outputs=outputs, target=target)
    model, tensor = pfv.load(vit), paddle.to_tensor(x)
    (first,), (middle, last) = model.forward_intermediates(tensor, [0]), model.forward_intermediates(tensor, 2, True)
    runs = [run(path, x)]
    if target == "standard":
        runs.append(openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x).to_tuple())
    for results in runs:
        for result, expected in zip(results, (last, first, model(tensor), last, middle), strict=True):
            assert relative_error(result, expected.numpy()) < bound
    with pytest.raises(ValueError, match="blocks are 0 to 2, so it has no output block3"):
        pfv.export_onnx(vit, tmp_path / "a.onnx", outputs=["block3"])


def test_vit_base(tmp_path):
    vit = sources.read(VIT_BASE)
    x = np.stack([prepare(path, vit.spec.preprocessing) for path in PHOTOS])
    path = pfv.export_onnx(vit, tmp_path / "a.onnx")
    model = onnx.shape_inference.infer_shapes(analysis.read_graph(path))
    ops = analysis.histogram(model)
    assert (model.ir_version, [(entry.domain, entry.version) for entry in model.opset_import]) == (8, [("", 17)])
    assert (sum(ops.values()) <= 300, ops["LayerNormalization"], ops["Shape"]) == (True, 25, 0)
    assert max(len(value.type.tensor_type.shape.dim) for value in model.graph.value_info) == 4
    assert analysis.histogram(analysis.optimized(path))["Erf"] == 0
    expected = run(path, x)[0]
    for precision, bound in (("fp16", 2e-3), ("int8", 0.025)):
        logits = run(pfv.export_onnx(vit, tmp_path / "b.onnx", precision=precision), x)[0]
        assert relative_error(logits, expected) < bound
        assert (logits.argmax(1) == expected.argmax(1)).all()


def test_a_wrong_graph_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "a.onnx"
    path.write_bytes(b"old")
    monkeypatch.setattr(graph.StandardGraph, "erf_of_scaled", lambda self, x: self.op("Erf", x))
    with pytest.raises(RuntimeError, match="logits are off by .* Nothing was written"):
        pfv.export_onnx(small(), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_random_weights_are_not_exported_by_accident(tmp_path):
    random_head = small_vit()
    random_head.head = paddle.nn.Linear(48, 3)
    for model in (
        zoo_module("vision_transformer").VisionTransformer(**SMALL),
        pfv.FusedVisionTransformer(**SMALL),
        random_head,
    ):
        with pytest.raises(ValueError, match="never trained or loaded"):
            pfv.export_onnx(model, tmp_path / "a.onnx")
    assert pfv.export_onnx(random_head, tmp_path / "a.onnx", allow_untrained=True).exists()


def test_what_only_paddle_can_run_is_refused_by_name(tmp_path):
    model = small_vit()
    model.head = paddle.nn.Sequential(model.head, paddle.nn.ReLU())
    for source in (model, pfv.fuse(model)):
        with pytest.raises(ValueError, match=r"head\.1: only Paddle can run this ReLU"):
            pfv.export_onnx(source, tmp_path / "a.onnx")
    wrapped = paddle.nn.Sequential(small_vit(), paddle.nn.Softmax())
    with pytest.raises(ValueError, match=r"forward of Sequential. For its ViT alone, pass prefix='0\.'"):
        pfv.export_onnx(wrapped, tmp_path / "a.onnx")
    assert pfv.export_onnx(wrapped, tmp_path / "a.onnx", prefix="0").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bf16"}, "precision must be one of fp32, fp16, int8"),
        ({"outputs": ["logit"]}, "An output must be one of"),
        ({"batch_size": 0}, "batch_size must be a positive integer"),
        ({"target": "minimal", "precision": "fp16"}, "float32 only"),
        ({"path": "model.pdparams"}, "must be a file that ends in .onnx"),
        ({"source": FAMILIES["shitu"], "outputs": ["logits"]}, "has no classifier"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        pfv.export_onnx(**{"source": small(), "path": tmp_path / "a.onnx"} | options)


def check_external_data(tmp_path, vit):
    pfv.export_onnx(vit, tmp_path / "here/模型.onnx")
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    assert sorted(file.name for file in moved.iterdir()) == ["模型.onnx", "模型.onnx.data"]
    np.testing.assert_allclose(
        run(moved / "模型.onnx", noise(1))[0], reference.forward(*vit, noise(1)), rtol=0, atol=1e-4
    )
    return (moved / "模型.onnx.data").stat().st_size


def test_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_PROTOBUF_LIMIT", 1000)
    check_external_data(tmp_path, small())


@pytest.mark.slow
def test_a_file_over_2_gb(tmp_path):
    spec = families.spec_of("MAE_vit_huge_patch14", img_size=32, patch_size=16, depth=29)
    assert check_external_data(tmp_path, ViT(spec, random_weights(spec))) > 2**31


def test_a_changed_fused_layer_is_read_as_it_is_now(tmp_path):
    class Rescaled(pfv.FusedVisionTransformer):
        def forward(self, x):
            return super().forward(2 * x - 1)

    with pytest.raises(ValueError, match="only Paddle can run its own forward"):
        pfv.export_onnx(Rescaled(**SMALL), tmp_path / "a.onnx")
    model, x = pfv.load(FAMILIES["cae"]), noise(2)
    model.head.bias = None
    for norm in (paddle.nn.LayerNorm(48, 1e-3), paddle.nn.Identity()):
        model.fc_norm = norm
        np.testing.assert_allclose(
            run(pfv.export_onnx(model, tmp_path / "a.onnx"), x)[0], model(paddle.to_tensor(x)).numpy(), atol=1e-4
        )
    model.head = paddle.nn.Linear(48, 10)
    assert sources.read(model).spec.labels == ()
    model.fc_norm = paddle.nn.ReLU()
    with pytest.raises(ValueError, match="fc_norm: only Paddle can run this ReLU"):
        pfv.export_onnx(model, tmp_path / "a.onnx")
