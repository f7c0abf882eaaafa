import copy

import numpy as np
import paddle
import pytest
from helpers import SMALL, as_array, assert_same, images, randomize, small_cae, small_foundation, small_vit, zoo_module
from paddle import nn

import paddle_fused_vit as pfv
from paddle_fused_vit.notice import Notice


def distilled(**options):
    return randomize(zoo_module("distilled_vision_transformer").DistilledVisionTransformer(**SMALL | options))


def quick_gelu_clip():
    model = small_foundation()
    for block in model.blocks:
        block.mlp.act = zoo_module("foundation_vit").QuickGELU()
    return model


def with_head(model, head):
    model.head = head
    return randomize(model)


CLIP_B16 = "CLIP_vit_base_patch16_224"
VARIANTS = {
    "headless": lambda: small_vit(class_num=0),
    "own scale": lambda: small_vit(qk_scale=0.9, qkv_bias=False, epsilon=1e-3, mlp_ratio=2.3),
    "dropout": lambda: small_vit(drop_rate=0.5, attn_drop_rate=0.5, drop_path_rate=0.5),
    "uneven image": lambda: small_vit(img_size=37),
    "distilled headless": lambda: distilled(class_num=0),
    "quick gelu": quick_gelu_clip,
    "tokens": lambda: small_foundation(return_embed=True),
    "patch tokens": lambda: small_foundation(CLIP_B16, return_embed=True),
    "token mean": lambda: small_foundation(return_embed=True, return_mean_embed=True),
    "patch mean": lambda: small_foundation(CLIP_B16, return_embed=True, return_mean_embed=True),
    "pooled twice": lambda: small_foundation(class_num=0),
    "mean twice": lambda: small_foundation(CLIP_B16, class_num=0),
    "always pooled": lambda: small_foundation(hugging_face_framework=True, return_embed=True),
    "unicom": lambda: small_foundation("MAE_vit_base_patch16", feature_frame=True, return_embed=True, conv_bias=True),
    "cae both biases": lambda: small_cae(use_rel_pos_bias=True, use_shared_rel_pos_bias=True, use_abs_pos_emb=False),
    "cae class token": lambda: small_cae(use_mean_pooling=False, init_values=0, qkv_bias=False),
    "own head": lambda: with_head(small_vit(), nn.Sequential(nn.Linear(48, 7), nn.Tanh(), nn.Dropout())),
    "own head on tokens": lambda: with_head(
        small_foundation(return_embed=True, return_mean_embed=True), nn.Conv1D(17, 2, 3)
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_gives_what_the_model_gives(variant):
    stock = VARIANTS[variant]()
    fused, x = pfv.fuse(stock), images(size=stock.patch_embed.img_size)
    assert_same(fused(x), stock(x))
    assert_same(fused.forward_features(x), stock.forward_features(x))
    assert fused.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize("size", [(48, 48), (16, 56), (32, 35), (21, 45)])
def test_foundation_models_take_other_sizes(size):
    stock = small_foundation(return_embed=True)
    assert_same(pfv.fuse(stock)(images(size=size)), stock(images(size=size)))


def test_follows_the_globals_that_a_later_model_has_set():
    stock = small_foundation(CLIP_B16)
    before = stock(images())
    small_foundation()
    assert not np.allclose(stock(images()).numpy(), before.numpy(), atol=0.1)
    assert_same(pfv.fuse(stock)(images()), stock(images()))


def test_forward_tokens():
    stock, seen = small_vit(), []
    fused = pfv.fuse(stock)
    stock.norm.register_forward_post_hook(lambda layer, inputs, output: seen.append(output))
    stock(images())
    assert_same(fused.forward_tokens(images()), seen[0])


def test_the_model_is_untouched_and_shares_nothing():
    stock = small_vit(drop_rate=0.5)
    stock.train()
    before = copy.deepcopy(stock.state_dict())
    fused = pfv.fuse(stock)
    assert stock.training and fused.training
    randomize(fused, seed=5)
    for name, tensor in stock.state_dict().items():
        np.testing.assert_array_equal(tensor.numpy(), before[name].numpy())


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 0.01), ("bfloat16", 0.1)])
def test_a_16_bit_model(dtype, bound):
    stock = small_cae(use_rel_pos_bias=True)
    expected = stock(images())
    result = pfv.fuse(getattr(stock, dtype)())(images().astype(dtype))
    assert result.dtype == getattr(paddle, dtype)
    assert_same(result, expected, atol=bound)


class Siamese(nn.Layer):
    def __init__(self):
        super().__init__()
        self.left = self.right = small_vit()
        self.others = nn.LayerList([small_vit(1)])
        self.plain_list = [self.left]

    def forward(self, x):
        return self.left(x) - self.right(-x) + self.others[0](x) * self.plain_list[0](x)


def test_a_users_own_wrapper():
    stock = Siamese()
    fused = pfv.fuse(stock, "fp32")
    assert type(fused) is Siamese
    assert fused.left is fused.right is fused.plain_list[0]
    assert isinstance(fused.others[0], pfv.FusedVisionTransformer)
    assert_same(fused(images()), stock(images()))
    assert (pfv.fuse(fused, "bf16").left.precision, fused.left.precision) == ("bf16", "fp32")


def put(path, value):
    def change(model):
        parent, _, key = path.rpartition(".")
        setattr(dict(model.named_sublayers(include_self=True))[parent], key, value)

    return change


CHANGES = {
    "blocks.1.mlp.act: it is a ReLU": put("blocks.1.mlp.act", nn.ReLU()),
    "blocks.0.mlp.act: .*tanh": put("blocks.0.mlp.act", nn.GELU(approximate=True)),
    "blocks.1: its scale is 0.5": put("blocks.1.attn.scale", 0.5),
    "blocks.0.norm2: its epsilon": put("blocks.0.norm2._epsilon", 1e-3),
    "blocks.1.attn: its forward is not": put("blocks.1.attn.forward", lambda x: x),
    "blocks.0.attn.qkv: it is a Sequential": put("blocks.0.attn.qkv", nn.Sequential(nn.Linear(48, 144))),
    "blocks.0.mlp.drop: its mode": put("blocks.0.mlp.drop", nn.Dropout(0.5, mode="downscale_in_infer")),
    "the model: blocks.1.adapter.weight has no place": put("blocks.1.adapter", nn.Linear(2, 2)),
    "the model: its forward_features": put("forward_features", lambda x: x),
    "patch_embed: it does not compute": put("patch_embed.proj._stride", [7, 7]),
    "blocks.1.norm1: it has a forward hook": lambda model: model.blocks[1].norm1.register_forward_pre_hook(
        lambda *_: None
    ),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_changed_part_is_named_and_left_as_it_is(message):
    model = small_vit()
    CHANGES[message](model)
    model.eval()
    with pytest.raises(ValueError, match=f"Can't reproduce {message}"):
        pfv.load(model)
    with pytest.warns(Notice, match=f"Fused [12] of the 2 blocks .* Can't reproduce {message}"):
        fused = pfv.fuse(model)
    if "forward_features" not in message:  # which leaves a model that does not run
        assert_same(fused(images()), model(images()))


def test_an_edit_to_paddleclas_itself_is_refused(monkeypatch):
    module = zoo_module("vision_transformer")

    def forward(self, x):
        return 1.01 * self.fc2(self.act(self.fc1(x)))

    forward.__module__, forward.__qualname__ = module.__name__, "Mlp.forward"
    monkeypatch.setattr(module.Mlp, "forward", forward)
    with pytest.raises(ValueError, match=r"vit\.blocks\.0: it does not compute what the stock one does"):
        pfv.fuse(nn.LayerDict({"vit": small_vit()}))


def test_a_subclass_is_fused_whole_unless_it_overrides_forward():
    class Named(zoo_module("vision_transformer").VisionTransformer):
        pass

    class Softened(Named):
        def forward(self, x):
            return nn.functional.softmax(super().forward(x))

    assert np.isfinite(as_array(pfv.fuse(Named(**SMALL))(images()))).all()
    stock = randomize(Softened(**SMALL))
    with pytest.warns(Notice, match="Fused 2 of the 2 .* its forward is not that of the stock VisionTransformer"):
        assert_same(pfv.fuse(stock)(images()), stock(images()))


def test_what_is_no_vit():
    with pytest.raises(ValueError, match="This Linear holds no plain ViT"):
        pfv.fuse(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="but got str. For a file, use load"):
        pfv.fuse("model.pdparams")
    with pytest.raises(ValueError, match="precision must be one of .* but got 'float16'"):
        pfv.fuse(small_vit(), "float16")
    with pytest.raises(ValueError, match="it fails by itself"):
        pfv.fuse(small_vit(epsilon=0.1))


def test_extra_members_come_along():
    stock = small_vit()
    stock.aux = nn.Linear(48, 3)
    stock.register_buffer("centre", paddle.ones([3]))
    assert pfv.fuse(stock).state_dict().keys() == stock.state_dict().keys()


def test_the_projection_returns_with_its_identity_head():
    stock = small_foundation(return_embed=True, return_mean_embed=True)
    fused = pfv.fuse(stock)
    for head in (nn.Identity(), nn.Linear(48, 5), stock.head):
        stock.head = fused.head = head
        assert_same(fused(images()), stock(images()))
