"""The minimal target holds only the forms that miniONNXRuntime's kernels take, at its commit afa48b5."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from samples import small
from test_export import FAMILIES

import paddle_fused_vit as pfv
from paddle_fused_vit.model.head import HeadLayer
from paddle_fused_vit.model.random_weights import random_weights
from paddle_fused_vit.model.spec import ViT

# The least and most inputs, and the attributes that must be there: its defaults are not always ONNX's.
FORMS = {
    **dict.fromkeys(("Add", "Div", "Mul", "MatMul", "Reshape", "Squeeze"), (2, 2, ())),
    **dict.fromkeys(("Sigmoid", "Sqrt", "Tanh"), (1, 1, ())),
    "Concat": (2, 2, ("axis",)),
    "Conv": (2, 3, ("strides",)),
    "Gather": (2, 2, ("axis",)),
    "Gemm": (2, 3, ()),
    "LayerNormalization": (3, 3, ("axis", "epsilon")),
    "ReduceMean": (1, 1, ("axes",)),
    "Slice": (3, 5, ()),
    "Softmax": (1, 1, ("axis",)),
    "Split": (2, 2, ("axis",)),
    "Transpose": (1, 1, ("perm",)),
}


def with_every_step():
    spec = small().spec
    layers = [HeadLayer("layer_norm", "neck.norm", 10, 10, bias=False), HeadLayer("batch_norm", "neck.bn", 10, 10)]
    spec = replace(spec, neck=(*layers, HeadLayer("tanh", "neck.tanh"), HeadLayer("normalize", "neck.unit")))
    return ViT(spec, random_weights(spec))


MODELS = FAMILIES | {"every layer": with_every_step()}


@pytest.mark.parametrize("name", MODELS)
def test_each_node_has_a_form_that_its_kernel_takes(tmp_path, name):
    outputs = ("logits", "features", "probabilities", "tokens") if name == "plain" else ("logits", "features")
    path = pfv.export_onnx(MODELS[name], tmp_path / "a.onnx", target="minimal", batch_size=3, outputs=outputs)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert {array.dtype for array in constants.values()} == {np.dtype("float32"), np.dtype("int64")}
    ranks = {key: array.ndim for key, array in constants.items()}
    ranks |= {value.name: len(value.type.tensor_type.shape.dim) for value in (*graph.value_info, *graph.output)}
    for node in graph.node:
        least, most, attributes = FORMS[node.op_type]
        assert least <= len(node.input) <= most and all(node.input), node
        assert set(attributes) <= {attribute.name for attribute in node.attribute}, node
        if node.op_type == "Split":
            assert len(constants[node.input[1]]) == len(node.output)
        if node.op_type == "Gemm":
            assert [ranks[key] for key in node.input] == [2, 2, 1][: len(node.input)], node
        if node.op_type == "MatMul":
            assert min(ranks[key] for key in node.input) >= 2, node
