"""Exported folders: every option comes from the graph, and a graph that we can't reproduce is refused."""

import os
import pickle
import random
import shutil

import numpy as np
import paddle
import paddle.nn.functional as F  # noqa: N812
import pytest
from helpers import SMALL, assert_same, images, python, randomize, small_cae, small_foundation, small_vit, zoo_module
from paddle import nn
from paddleclas_runs import SMALL_DEIT, build, classification, export, infer, save_graph, transforms, write
from samples import CAT, FIXTURES, damaged

import paddle_fused_vit as pfv
from paddle_fused_vit import sources
from paddle_fused_vit.model.processing import to_scores
from paddle_fused_vit.notice import Notice


def with_activation(model, make):
    for block in model.blocks:
        block.mlp.act = make()
    return model


class Normalize(nn.Layer):
    def forward(self, x):
        return F.normalize(x, axis=-1)


def followed_by(model, *layers):
    return randomize(nn.Sequential(model, *layers))


STOCK = {
    "no zoo shape": lambda: small_vit(embed_dim=60, num_heads=5, depth=3, mlp_ratio=1.5, qk_scale=0.7, epsilon=7e-4),
    "no qkv bias or head": lambda: small_vit(qkv_bias=False, class_num=0),
    "distilled": lambda: randomize(zoo_module("distilled_vision_transformer").DistilledVisionTransformer(**SMALL)),
    "clip": lambda: small_foundation("CLIP_vit_base_patch16_224"),
    "quick gelu": lambda: with_activation(small_foundation(), zoo_module("foundation_vit").QuickGELU),
    "shitu": lambda: small_foundation("CLIP_vit_base_patch16_224", return_embed=True, return_mean_embed=True),
    "tokens": lambda: small_foundation(return_embed=True),
    "beit": lambda: small_foundation("BEiTv2_vit_base_patch16_224"),
    "cae": lambda: small_cae(use_rel_pos_bias=True, use_abs_pos_emb=False),
    "cae, shared bias": lambda: small_cae(use_shared_rel_pos_bias=True, use_mean_pooling=False),
    "a neck": lambda: followed_by(small_vit(), nn.BatchNorm1D(10), nn.Tanh(), nn.Linear(10, 4), Normalize()),
}


@pytest.mark.parametrize("fused", [False, True], ids=["stock", "fused"])
@pytest.mark.parametrize("name", STOCK)
def test_it_computes_what_the_graph_computes(tmp_path, name, fused):
    model = STOCK[name]()
    expected = model(images())
    loaded = pfv.load(save_graph(pfv.fuse(model) if fused else model, tmp_path))
    assert_same(loaded(images()), expected, 1e-4, 1e-4)


@pytest.mark.parametrize("name", ["clip", "tokens"])
def test_a_fused_export_with_an_open_size(tmp_path, name):
    model, x = STOCK[name](), images(size=(16, 64))
    expected, folder = model(x), save_graph(pfv.fuse(model), tmp_path, (None, 3, None, None))
    assert_same(pfv.load(folder, img_size=(16, 64))(x), expected, 1e-4, 1e-4)
    with pytest.raises(ValueError, match="a size of whole patches"):
        pfv.load(folder, img_size=34)


def test_heads_scale_and_epsilon_come_from_the_graph(tmp_path):
    spec = sources.read(save_graph(STOCK["no zoo shape"](), tmp_path, (2, 3, 32, 32))).spec
    assert (spec.num_heads, spec.depth, spec.mlp_dim, spec.scale, spec.epsilon) == (5, 3, 90, 0.7, 7e-4)
    assert (spec.preprocessing, spec.classifies) == (None, False)


@pytest.mark.parametrize(
    ("last", "activation"), [(nn.Softmax, "softmax"), (nn.Sigmoid, "sigmoid"), (nn.Identity, "none")]
)
def test_the_graphs_own_activation_goes_before_the_configs(tmp_path, last, activation):
    model = followed_by(small_vit(), last())
    save_graph(model, tmp_path)
    write({"PreProcess": {"transform_ops": transforms()[1:]}, "PostProcess": {"Topk": {}}}, tmp_path / "inference.yml")
    assert pfv.Predictor(tmp_path).scoring == pfv.Postprocessing(activation, topk=1)
    assert_same(pfv.load(tmp_path)(images()), model[0](images()))


@pytest.mark.parametrize(("name", "activation"), [("vit", "softmax"), ("cae", "sigmoid"), ("clip", "none")])
def test_graphs_from_paddle_2(name, activation):
    model = pfv.load(FIXTURES / f"paddle2/{name}.pdmodel")
    assert (model.spec.postprocessing or pfv.Postprocessing()).activation == activation
    expected = np.load(FIXTURES / "paddle2/expected.npz")[name]
    assert_same(to_scores(model(images()).numpy(), activation), expected, 1e-4, 1e-5)


@pytest.mark.parametrize(("precision", "bound"), [("auto", 1e-3), ("int8", 0.05), ("weight_only_int4", 0.02)])
@pytest.mark.filterwarnings("ignore::paddle_fused_vit.notice.Notice")
def test_models_saved_in_format_1(precision, bound):
    stored = np.load(FIXTURES / "format1/expected.npz")
    model = pfv.load(FIXTURES / "format1" / precision, precision="int8" if precision == "int8" else "auto")
    assert_same(model(paddle.to_tensor(stored["images"])), stored[precision], 0, bound)


def test_quantised_and_half_precision_graphs(tmp_path):
    fused = pfv.fuse(small_vit(), "weight_only_int8")
    with pytest.warns(Notice, match="holds weight_only_int8 weights"):
        assert_same(pfv.load(save_graph(fused, tmp_path))(images()), fused(images()), 0, 0.02)
    for dtype in ("float16", "bfloat16"):
        half = pfv.fuse(small_vit()).to(dtype=dtype)
        loaded = pfv.load(save_graph(half, tmp_path, dtype=dtype))
        assert_same(loaded(images()), pfv.fuse(half, "fp32").float()(images()))


def test_positions_that_the_graph_resamples(tmp_path):
    model, x = small_foundation(), images(size=(48, 64))
    assert_same(pfv.load(save_graph(model, tmp_path, (None, 3, 48, 64)))(x), model(x))


def test_a_graph_that_leaves_the_image_size_open(tmp_path):
    model, x = small_vit(), images()
    save_graph(model, tmp_path, (None, 3, None, None))
    with pytest.raises(ValueError, match="does not state its image size"):
        pfv.load(tmp_path)
    assert_same(pfv.load(tmp_path, img_size=32)(x), model(x))


def post_norm(model):
    class Block(type(model.blocks[1])):
        def forward(self, x):
            x = self.norm1(x + self.attn(x))
            return self.norm2(x + self.mlp(x))

    model.blocks[1].__class__ = Block
    return model


def parallel_branches(model):
    """The same ops in the same order, wired in another way."""

    class Block(type(model.blocks[1])):
        def forward(self, x):
            return x + self.attn(self.norm1(x)) + self.mlp(self.norm2(x))

    model.blocks[1].__class__ = Block
    return model


def hidden_by_softmax():
    """A Dropout that scales, before a head whose softmax is all but one-hot."""
    model = followed_by(
        small_vit(class_num=0), nn.Dropout(0.5, mode="downscale_in_infer"), nn.Linear(48, 3), nn.Softmax()
    )
    model[2].bias.set_value(np.float32([30, 0, 0]))
    return model


class Transpose(nn.Layer):
    def forward(self, x):
        return x.transpose([0, 1, 3, 2])


def uneven_heads(model):
    model.blocks[1].attn.num_heads = 6
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_activation(small_vit(), nn.ReLU), "op relu in .*Mlp.*only Paddle can run"),
        (lambda: with_activation(small_vit(), lambda: nn.GELU(True)), "op gelu.*tanh approximation"),
        (lambda: post_norm(small_vit()), "op matmul.*a plain ViT has layer_norm here"),
        (lambda: parallel_branches(small_vit()), "op layer_norm.*to the end of blocks.1, it does not compute"),
        (lambda: uneven_heads(small_vit()), "op layer_norm.*to the end of blocks.1, it does not compute"),
        (lambda: followed_by(small_vit(), nn.Softmax(), nn.Linear(10, 2)), "op softmax.*only Paddle can run a head"),
        (lambda: followed_by(small_vit(), nn.Softmax(0)), "to the output, it does not compute"),
        (lambda: nn.Sequential(nn.Conv2D(3, 4, 3), nn.Flatten()), "op conv2d.*neither overlap nor are padded"),
        (hidden_by_softmax, "to the output, it does not compute"),
        (lambda: nn.Sequential(Transpose(), pfv.fuse(small_vit())), "op fused_vit_program.*images are rearranged"),
        (lambda: followed_by(small_vit(class_num=1), nn.Flatten(0)), "op add.*output is reshaped"),
    ],
    ids=range(11),
)
def test_the_first_op_that_we_cannot_reproduce_is_named(tmp_path, make, message):
    with pytest.raises(ValueError, match=f"Can't reproduce .*inference.json from its .*{message}"):
        sources.read(save_graph(make(), tmp_path, (2, 3, 32, 32)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("模型 v1.2")
    (folder / "labels.txt").write_text("".join(f"{index} class {index}\n" for index in range(10)))
    config = classification(after={"name": "Topk", "topk": 2, "class_id_map_file": str(folder / "labels.txt")})
    model = build(config)
    return export(model, config, folder / "inference"), infer(model, config, [CAT])[0]


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported[0], tmp_path / "export")


@pytest.mark.parametrize("given", ["", "..", "inference", "inference.json", "inference.pdiparams", "inference.yml"])
def test_paths(exported, given):
    (result,) = pfv.Predictor(exported[0] / given).predict(CAT)
    assert result["label_names"] == exported[1]["label_names"]


def test_it_pickles_and_changes_no_mode_of_paddles(exported):
    predictor = pfv.Predictor(exported[0])
    assert paddle.in_dynamic_mode()
    assert pickle.loads(pickle.dumps(predictor)).predict(CAT) == predictor.predict(CAT)


def test_a_graph_alone_needs_its_preprocessing_stated(exported, folder):
    (folder / "inference.yml").unlink()
    with pytest.raises(ValueError, match="Nothing states how"):
        pfv.Predictor(folder)
    assert pfv.Predictor(folder, classification()).predict(CAT, 2)[0]["class_ids"] == exported[1]["class_ids"]
    assert pfv.Predictor(folder, SMALL_DEIT["name"]).preprocessing.interpolation == "bicubic"


def test_a_checkpoint_in_the_same_folder(folder):
    (folder / "older.pdparams").touch()
    with pytest.raises(ValueError, match="holds a checkpoint and an export. Name .*older.pdparams or"):
        sources.read(folder)
    assert sources.read(folder / "inference.json").spec.class_num == 10


def test_the_config_of_another_model_is_not_used(exported, tmp_path):
    folder = shutil.copytree(exported[0], tmp_path / "PaddleClas/inference")
    (folder / "inference.yml").unlink()
    write(classification(), tmp_path / "config.yaml")
    write(classification({"name": "ResNet50"}), folder / "config.yaml")
    assert sources.read(folder).spec.preprocessing is None


def test_nothing_is_unpickled(tmp_path, monkeypatch):
    class Command:
        def __reduce__(self):
            return os.mkdir, ("made_by_a_pickle",)

    monkeypatch.chdir(tmp_path)
    for suffix in (".pdmodel", ".pdiparams"):
        shutil.copy(FIXTURES / f"paddle2/vit{suffix}", f"inference{suffix}")
    (tmp_path / "inference.pdiparams.info").write_bytes(pickle.dumps(Command()))
    assert sources.read(tmp_path).spec.class_num == 10
    assert not os.path.exists("made_by_a_pickle")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("inference.json", None, "its .json or .pdmodel is missing"),
        ("inference.pdiparams", None, "its .pdiparams file is missing"),
        ("inference.json", lambda data: data[:-50], "inference.json is damaged"),
        ("inference.json", lambda data: b"", "inference.json is damaged"),
        ("inference.pdiparams", lambda data: data[:-50], "inference.pdiparams is cut short"),
        ("inference.pdiparams", lambda data: b"", "inference.pdiparams is cut short"),
        ("inference.pdiparams", lambda data: b"version https://git-lfs", "inference.pdiparams is cut short"),
        ("inference.pdiparams", lambda data: data[:4] + b"\xbe" + data[5:], "tensor 0 has a wrong header"),
        ("inference.pdiparams", lambda data: (FIXTURES / "format1/auto.pdiparams").read_bytes(), "does not belong"),
    ],
    ids=range(9),
)
def test_files_that_are_missing_or_cut_short(folder, file, change, message):
    (folder / file).write_bytes(change((folder / file).read_bytes())) if change else (folder / file).unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        sources.read(folder)


READ_EACH = """
import sys, pathlib
from paddle_fused_vit import sources
for folder in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    print(folder, end=" ", file=sys.stderr, flush=True)
    try:
        sources.read(folder)
    except ValueError as error:
        assert str(folder) in str(error), error
        print("refused")
"""


@pytest.mark.parametrize("suffix", [".json", ".pdmodel", ".pdiparams"])
def test_damage_gives_a_clear_error_or_a_model(exported, tmp_path, fuzz_rounds, suffix):
    """In a process of its own, since it is Paddle's C++ that reads them."""
    stem = FIXTURES / "paddle2/vit" if suffix == ".pdmodel" else exported[0] / "inference"
    chance, rounds = random.Random(0), min(fuzz_rounds // 4, 2000)
    for index in range(rounds):
        (folder := tmp_path / f"{index:04}").mkdir()
        for part in (".pdmodel" if suffix == ".pdmodel" else ".json", ".pdiparams"):
            data = stem.with_suffix(part).read_bytes()
            (folder / f"inference{part}").write_bytes(damaged(data, chance) if part == suffix else data)
    assert rounds // 2 < python(READ_EACH, tmp_path).stdout.count("refused")


def test_a_fused_graph_is_read_without_a_compiler(tmp_path):
    code = "import sys, paddle_fused_vit as pfv; print(pfv.Predictor(*sys.argv[1:]).runs_on[:3])"
    result = python(code, FIXTURES / "format1/auto", SMALL_DEIT["name"], CXX="false", FUSED_VIT_CACHE=str(tmp_path))
    assert result.stdout == "cpu\n" and not os.listdir(tmp_path)
