"""fuse on models that it does not know as a whole."""

import copy
import pickle
import warnings

import paddle
import pytest
from helpers import assert_same, images, python, randomize, small_vit, zoo_module
from paddle import nn
from paddle.static import InputSpec

import paddle_fused_vit as pfv
from paddle_fused_vit.nn.blockwise import FusedBlock
from paddle_fused_vit.notice import Notice

SIZES = {"img_size": 64, "patch_size": 16, "embed_dim": 48, "depth": 4, "num_heads": 3, "qkv_bias": True}
Block = zoo_module("vision_transformer").Block


def tokens(count=11):
    return paddle.randn([2, count, 48])


def fused_by_block(model, message, precision="auto"):
    with pytest.warns(Notice, match=message):
        return pfv.fuse(model, precision)


def blocks(*kinds):
    return randomize(nn.Sequential(*(kind(48, 3, qkv_bias=True) for kind in kinds)))


@pytest.fixture
def no_stock_forward():
    """A fused block warns when it falls back."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*stock forward", Notice)
        yield


def test_paddlesegs_backbone(tmp_path, no_stock_forward):
    from paddleseg.models.backbones.vision_transformer import VisionTransformer

    paddle.save({}, str(tmp_path / "none.pdparams"))  # it can't be built without a file
    stock = randomize(VisionTransformer(**SIZES, drop_path_rate=0.1, pretrained=str(tmp_path / "none.pdparams")))
    fused = fused_by_block(stock, "Fused 4 of the 4 blocks of this VisionTransformer")
    assert fused.state_dict().keys() == stock.state_dict().keys()
    for x in (images(size=64), images(size=(96, 48))):
        assert_same(tuple(fused(x)[0]), tuple(stock(x)[0]))


@pytest.mark.parametrize("options", [{}, {"use_rel_pos_bias": True, "init_values": 0.1}])
def test_paddledetections_backbone(no_stock_forward, options):
    from ppdet.modeling.backbones.vision_transformer import VisionTransformer

    stock = randomize(VisionTransformer(**SIZES | {"img_size": [64, 64]}, out_indices=[0, 1, 2, 3], **options))
    fused, x = fused_by_block(stock, "Fused 4 of the 4 blocks"), {"image": images(size=64)}
    for level, expected in zip(fused(x), stock(x), strict=True):
        assert_same(level, expected)


def test_a_bias_that_the_model_passes_to_its_blocks_is_not_dropped():
    from ppdet.modeling.backbones.vision_transformer import Block

    stock, bias, x = blocks(Block), paddle.randn([3, 11, 11]), tokens()
    fused = fused_by_block(stock, "Fused 1 of the 1")
    with pytest.warns(Notice, match="more than plain tokens, so its stock forward runs"):
        assert_same(fused[0](x, bias), stock[0](x, bias))


class PostNorm(Block):
    def forward(self, x):
        x = self.norm1(x + self.attn(x))
        return self.norm2(x + self.mlp(x))


class Windowed(Block):
    """Standard up to 256 tokens."""

    def forward(self, x):
        return paddle.concat([Block.forward(self, x[:, at : at + 256]) for at in range(0, x.shape[1], 256)], 1)


class NeedsItsGrid(Block):
    def forward(self, x, height, width):
        return super().forward(x)


class TanhGelu(Block):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, act_layer=lambda: nn.GELU(approximate=True), **options)


class QuickGelu(Block):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, act_layer=zoo_module("foundation_vit").QuickGELU, **options)


class Adapted(Block):
    """Its adapter starts at zero, so for now it computes what a standard block does."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.gate = self.create_parameter([1], default_initializer=nn.initializer.Constant(0))

    def forward(self, x):
        return super().forward(x) + self.gate * x


class ClampsItsActivation(Block):
    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp.fc2(self.mlp.act(self.mlp.fc1(self.norm2(x))).clip(-10, 10))


class KeepsItsResult(Block):
    def forward(self, x):
        self.features = super().forward(x)
        return self.features


class MaybeWindowed(Block):
    window = None

    def forward(self, tokens, scaled=True):
        size = self.window[0] if self.window else tokens.shape[1]
        parts = [Block.forward(self, tokens[:, at : at + size]) for at in range(0, tokens.shape[1], size)]
        return paddle.concat(parts, 1) * (1 if scaled else 2)


def test_blocks_of_one_class_that_differ_in_a_setting():
    stock = blocks(MaybeWindowed, MaybeWindowed)
    stock[1].window = (32, 32)
    x = tokens(70)
    assert_same(fused_by_block(stock, "Fused 1 of the 2")(x), stock(x))


def test_a_block_is_called_as_its_own_forward_is():
    stock, x = blocks(MaybeWindowed), tokens()
    fused = fused_by_block(stock, "Fused 1")
    with warnings.catch_warnings():
        warnings.simplefilter("error", Notice)
        assert_same(fused[0](tokens=x, scaled=True), stock[0](x))
    with pytest.warns(Notice, match="stock forward runs"):
        assert_same(fused[0](x, None), stock[0](x, None))


def test_blocks_that_share_a_part_in_a_quantised_graph():
    stock, x = blocks(Block, Block), tokens()
    stock[1].attn = stock[0].attn
    fused = fused_by_block(stock, "Fused 2", "int8")
    assert_same(paddle.jit.to_static(copy.deepcopy(fused), full_graph=True)(x), fused(x), atol=1e-5)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_change_under_the_bytecode_mode(when):
    """In a process of its own, since that mode behaves differently once it has seen a function."""
    code = """
import sys, paddle, paddle_fused_vit as pfv
from paddleclas.ppcls.arch.backbone.model_zoo.vision_transformer import Block
stock, x = paddle.nn.Sequential(Block(48, 3)), paddle.randn([2, 5, 48])
stock.eval()
fused = paddle.jit.to_static(pfv.fuse(stock), full_graph=False)
if sys.argv[1] == "after":
    fused(x), fused(x)
stock[0].attn.scale = fused[0].attn.scale = 9.0
print(float((fused(x) - stock(x)).abs().max()))
"""
    assert float(python(code, when).stdout.split()[-1]) < 1e-4


@pytest.mark.parametrize(
    "odd", [PostNorm, Windowed, NeedsItsGrid, TanhGelu, Adapted, ClampsItsActivation, KeepsItsResult]
)
def test_a_block_that_computes_anything_else_is_left(odd):
    stock = nn.Sequential(*blocks(Block, QuickGelu), odd(48, 3, qkv_bias=True))
    fused = fused_by_block(stock, "Fused 2 of the 3 blocks of this Sequential")
    assert [isinstance(block, FusedBlock) for block in fused] == [True, True, False]
    assert not any(isinstance(block, FusedBlock) for block in stock)
    x = tokens()
    assert_same(fused[1](fused[0](x)), stock[1](stock[0](x)))


CHANGES = {
    "an activation": lambda block: setattr(block.mlp, "act", nn.ReLU()),
    "a scale": lambda block: setattr(block.attn, "scale", 1.0),
    "an epsilon": lambda block: setattr(block.norm2, "_epsilon", 1e-3),
    "a layer": lambda block: setattr(block.attn, "proj", copy.deepcopy(randomize(nn.Linear(48, 48)))),
    "a list": lambda block: setattr(block.attn, "mask", [paddle.ones([1])]),
    "a bias": lambda block: setattr(block.attn.qkv, "bias", None),
    "a forward": lambda block: setattr(block.mlp, "forward", lambda x: x),
    "a hook": lambda block: block.attn.register_forward_post_hook(lambda _, __, out: 2 * out),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_takes_effect(change):
    stock, x = blocks(Block), tokens()
    fused = fused_by_block(stock, "Fused 1")
    fused(x)
    for model in (stock, fused):
        CHANGES[change](model[0])
    with pytest.warns(Notice, match="stock forward runs"):
        assert_same(fused(x), stock(x))


def test_weights_copies_and_precisions(no_stock_forward):
    stock, x = blocks(Block, Block), tokens()
    fused = fused_by_block(stock, "Fused 2")
    fused(x)
    for model in (stock, fused):
        randomize(model, seed=3)
        model[0].register_forward_post_hook(halve)
    for model in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert isinstance(model[0], Block)
        assert_same(model(x), stock(x))
    assert 1e-3 < float((pfv.fuse(fused, "int8")(x) - stock(x)).abs().max()) < 0.2
    with pytest.raises(NotImplementedError, match="is for inference"):
        fused(x).sum().backward()


def halve(layer, inputs, output):
    return output / 2


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_in_graphs(tmp_path, no_stock_forward, precision):
    fused, x = fused_by_block(blocks(Block, Block), "Fused 2", precision), tokens()
    paddle.jit.save(copy.deepcopy(fused), str(tmp_path / "model"), [InputSpec([None, None, 48], "float32")])
    assert (tmp_path / "model.json").read_text().count("layer=attention") == 2
    graphs = [paddle.jit.to_static(copy.deepcopy(fused), full_graph=full) for full in (True, False)]
    for graph in (*graphs, paddle.jit.load(str(tmp_path / "model"))):
        assert_same(graph(x), fused(x), atol=1e-5)


def test_summary_counts_the_blocks():
    stock = blocks(Block, Block)
    assert paddle.summary(fused_by_block(stock, "Fused 2"), (1, 5, 48)) == paddle.summary(stock, (1, 5, 48))


def test_dynamic_img_size_needs_a_whole_model():
    stock = small_vit()
    stock.pos_drop = nn.ReLU()
    with pytest.raises(ValueError, match="its own code decides the image size"):
        pfv.fuse(stock, dynamic_img_size=True)
