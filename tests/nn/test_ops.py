import paddle
import pytest
from helpers import assert_same, small_vit

from paddle_fused_vit import ops


@pytest.fixture
def block():
    return small_vit().blocks[0]


def tokens(*shape):
    paddle.seed(0)
    return paddle.randn([*shape, 48])


def attention(block, x, **options):
    qkv, proj = block.attn.qkv, block.attn.proj
    return ops.qkv_attention(x, qkv.weight, qkv.bias, proj.weight, proj.bias, 3, **options)


def ffn(block, x, **options):
    fc1, fc2 = block.mlp.fc1, block.mlp.fc2
    return ops.ffn(x, fc1.weight, fc1.bias, fc2.weight, fc2.bias, **options)


def whole_block(block, x):
    x = attention(block, x, norm_weight=block.norm1.weight, norm_bias=block.norm1.bias, residual=True)
    return ffn(block, x, norm_weight=block.norm2.weight, norm_bias=block.norm2.bias, residual=True)


def test_each_op_replaces_its_stock_layer(block):
    x = tokens(2, 50)
    assert_same(ops.layer_norm(x, block.norm1.weight, block.norm1.bias), block.norm1(x))
    assert_same(attention(block, x), block.attn(x))
    assert_same(ffn(block, x[0, 0]), block.mlp(x[0, 0]))
    assert_same(whole_block(block, x), block(x))
    assert ffn(block, x.astype("float16")).dtype == paddle.float16
    assert attention(block, tokens(0, 5)).shape == [0, 5, 48]


@pytest.mark.parametrize("full_graph", [True, False])
def test_ops_in_a_static_graph(block, full_graph):
    def forward(x):
        return whole_block(block, x)

    assert_same(paddle.jit.to_static(forward, full_graph=full_graph)(tokens(2, 9)), block(tokens(2, 9)))


def test_ops_see_new_weights(block):
    x = tokens(2, 9)
    whole_block(block, x)
    block.set_state_dict(small_vit(4).blocks[0].state_dict())
    assert_same(whole_block(block, x), block(x))


def test_errors(block):
    with pytest.raises(ValueError, match=r"takes \[batch, tokens, 48\] with these weights, but got \[5, 48\]"):
        attention(block, tokens(5))
    with pytest.raises(ValueError, match=r"mlp.fc2.weight must have shape \[192, 48\], but has \[48, 192\]"):
        ops.ffn(tokens(5), block.mlp.fc1.weight, None, block.mlp.fc1.weight, None)
    with pytest.raises(NotImplementedError, match="is for inference"):
        ffn(block, tokens(5)).sum().backward()
