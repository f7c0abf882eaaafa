"""What only a device can show: sizes that fill it, kernels that overlap, graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from checks import assert_close
from test_encoder import PLAIN, check, images_for
from test_layers import check_attention

from paddle_fused_vit.model.head import ALL_TOKENS, Readout
from paddle_fused_vit.model.random_weights import random_weights

WIDE = replace(PLAIN, img_size=(112, 112), embed_dim=256, num_heads=4, mlp_dim=1024, depth=3)  # 197 tokens


def test_heads_of_64_with_every_kind_of_last_tile(target):
    for tokens in (1, 16, 17, 33, 64, 65, 128, 129, 197, 577):
        check_attention(target, 2, tokens, 2, 64, extras=False)


def test_more_tiles_than_multiprocessors(target):
    """Blocks then take several tiles each, some of them nearly empty."""
    check_attention(target, 60, 130, 3, 64, extras=False)
    check_attention(target, 30, 520, 2, 64, extras=False)
    spec = replace(PLAIN, depth=1, embed_dim=128, mlp_dim=320)
    check(target, spec, ALL_TOKENS, images_for(spec, 4000))


@pytest.mark.parametrize(("batch", "readout"), [(1, ALL_TOKENS), (3, Readout()), (12, ALL_TOKENS)])
def test_blocks_whose_depth_is_split_or_added_in_place(target, batch, readout):
    check(target, replace(WIDE, layer_scale=True), readout, images_for(WIDE, batch))


def test_a_broken_image_spares_its_batch_mates_in_a_shared_tile(target):
    model, images = target.encoder(WIDE, random_weights(WIDE)), images_for(WIDE)
    clean = model(images)
    images[1, 1, 7, 7] = np.nan
    result = model(images)
    assert np.isnan(result[1]).all()
    np.testing.assert_array_equal(result[::2], clean[::2])


class Bound:
    """A model on buffers that stay where they are, as a framework's allocator keeps them."""

    def __init__(self, model, batch):
        self.model, self.images = model, torch.from_numpy(images_for(WIDE, batch)).cuda()
        self.positions = torch.from_numpy(model.positions).cuda()
        (shape,), size = model.native.plan(self._call())
        self.output, self.workspace = self.images.new_empty(shape), self.images.new_empty(size, dtype=torch.uint8)

    def _call(self):
        raw = [(tensor.data_ptr(), "float32", tensor.shape) for tensor in (self.images, self.positions)]
        return self.model.target.core.Call(*raw, torch.cuda.current_stream().cuda_stream)

    def __call__(self):
        self.output.fill_(torch.nan)
        self.workspace.fill_(0xFF)
        self.model.native.run(self._call(), [self.output.data_ptr()], self.workspace.data_ptr(), len(self.workspace))
        return self.output.clone()


def wide_model(base, precision, kernel):
    if kernel not in [name for _, name in base.core.choices(precision, "float32", 0)]:
        pytest.skip("wgmma needs sm_90, and has no float32")
    return replace(base, precision=precision, kernel=kernel).encoder(WIDE, random_weights(WIDE))


@pytest.mark.parametrize("batch", [1, 40])
def test_reruns_are_bit_identical_and_follow_the_input(target, batch):
    """A kernel that started too early would read the poison. From the fourth call on, a graph may run."""
    run = Bound(target.encoder(WIDE, random_weights(WIDE)), batch)
    first = run()
    assert all(torch.equal(result, first) for result in [run() for _ in range(30)])
    run.images.neg_()
    np.testing.assert_array_equal(run().cpu().numpy(), run.model(-images_for(WIDE, batch)))


def test_a_recurring_call_becomes_one_launch(base):
    run = Bound(wide_model(base, "fp16", "cuda-wgmma"), 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(10):
            run()
        torch.cuda.synchronize()
    assert sum(event.name.startswith("cudaGraphLaunch") for event in profile.events()) == 7


def test_a_graph_is_not_replayed_for_other_buffers_or_sizes(base):
    run = Bound(wide_model(base, "fp16", "cuda-wgmma"), 2)
    first, *_ = [run() for _ in range(6)]
    kept = run.images, run.output
    run.output = torch.empty_like(run.output)
    assert torch.equal(run(), first)
    run.images, run.output = run.images.flip(0), kept[1]
    assert torch.equal(run(), first.flip(0))
    run.images = kept[0][:1]
    assert run()[1].isnan().all()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "weight_only_int4"])
@pytest.mark.parametrize("kernel", ["cuda", "cuda-wgmma"])
def test_a_new_shape_can_be_captured_while_another_model_is_freed(base, precision, kernel):
    model, other = wide_model(base, precision, kernel), Bound(wide_model(base, precision, kernel), 1)
    for _ in range(6):
        other()
    run, graph = Bound(model, 5), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del other
        result = run()
    graph.replay()
    assert_close(model.target, result.cpu().numpy(), model(images_for(WIDE, 5)))


@pytest.mark.parametrize("kernel", ["cuda", "cuda-wgmma"])
def test_threads_share_a_model_on_their_own_streams(base, kernel):
    model = wide_model(base, "fp16", kernel)

    def reruns_agree(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            run, results = Bound(model, batch), []
            for _ in range(20):
                results.append(run().cpu().numpy())
                torch.cuda.synchronize()  # which would fail if another thread were capturing
        return (np.array(results) == model(images_for(WIDE, batch))).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(reruns_agree, [1, 2, 7, 30]))
