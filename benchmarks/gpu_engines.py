"""What gpu_check.py times: the core, timm, and timm under torch.compile. Each runs as one CUDA graph."""

import copy
import multiprocessing
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from timm_model import build_timm
from torch.nn.attention import SDPBackend, sdpa_kernel

from paddle_fused_vit.model import families
from paddle_fused_vit.model.program import packed_weights, to_text
from paddle_fused_vit.model.random_weights import random_weights
from paddle_fused_vit.model.spec import ViT
from paddle_fused_vit.model.vit_programs import features_of, vit_program

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CHECKED_IMAGES = [0, -1]  # of a batch
ROUND_SECONDS = 0.1  # long enough for a card to reach its power limit
ATTENTION_KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


@dataclass(frozen=True)
class Network:
    name: str
    place: str  # "cpu" in a rehearsal, which shrinks the model

    @cache  # noqa: B019 - there are only a few, and they live as long as the process
    def vit(self) -> ViT:
        sizes = {"depth": 1, "embed_dim": 64, "num_heads": 2, "img_size": 32} if self.place == "cpu" else {}
        spec = families.spec_of(self.name, **sizes)
        return ViT(spec, random_weights(spec))

    def images(self, batch: int) -> Any:
        generator = torch.Generator(self.place).manual_seed(0)
        return torch.randn(batch, 3, *self.vit().spec.img_size, generator=generator, device=self.place)

    def timm(self) -> Any:
        with torch.device(self.place):
            return build_timm(self.vit()).requires_grad_(False)


def capture(run: Callable[[], Any]) -> tuple[Callable[[], Any], Any]:
    """A call that replays `run`, and the result of a replay."""
    if not torch.cuda.is_available():
        return run, run()
    direct, graph = run().clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    replayed.fill_(torch.nan)
    graph.replay()
    if not torch.equal(replayed, direct):
        raise RuntimeError("A CUDA graph gave another result than the call that it captured.")
    return lambda: (graph.replay(), run), replayed  # `run` keeps the buffers alive


class Engine:
    def __init__(self, call: Callable[[], Any], logits: Any) -> None:
        self.call, self.logits = call, logits[CHECKED_IMAGES].float().cpu().numpy()
        self._milliseconds(4)  # by when the core has made its own graph
        self.calls_in_a_round = max(1, int(1e3 * ROUND_SECONDS / self._milliseconds(2)))

    def _milliseconds(self, calls: int) -> float:
        wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            self.call()
        wait()
        return 1e3 * (time.perf_counter() - start) / calls

    def time_a_round(self) -> float:
        return self._milliseconds(self.calls_in_a_round)


class Fused:
    """The core, and then the head in PyTorch as the Paddle layer has it in Paddle."""

    def __init__(self, core: Any, network: Network, precision: str, weights: dict[str, Any]) -> None:
        """`precision` may end in @ and the name of a kernel."""
        self.core, self.weights = core, weights
        precision, _, kernel = precision.partition("@")
        self.dtype = DTYPES.get(precision, torch.float32)
        spec = network.vit().spec
        program = vit_program(spec, {"features": features_of(spec)})
        text = to_text(program, precision).replace("\n", f" kernel={kernel}\n" if kernel else "\n", 1)
        self.model = core.Model(text, [self._raw(weights[name]) for name in packed_weights(program)], 0)

    @staticmethod
    def _raw(tensor: Any) -> tuple[int, str, list[int]]:
        return tensor.data_ptr(), str(tensor.dtype).removeprefix("torch."), list(tensor.shape)

    def bind(self, images: Any) -> Callable[[], Any]:
        images = images.to(self.dtype)

        def call() -> Any:
            stream = torch.cuda.current_stream().cuda_stream if images.is_cuda else 0
            return self.core.Call(self._raw(images), self._raw(self.weights["pos_embed"]), stream)

        (shape,), size = self.model.plan(call())
        features, workspace = images.new_empty(shape, dtype=torch.float32), images.new_empty(size, dtype=torch.uint8)

        def run() -> Any:
            self.model.run(call(), [features.data_ptr()], workspace.data_ptr(), size)
            return torch.addmm(self.weights["head.bias"], features, self.weights["head.weight"])

        return run


def timm_engine(model: Any, images: Any, precision: str, attention: str = "cudnn", compiled: bool = False) -> Engine:
    """`attention` is the kernel that PyTorch tries first."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    model = copy.deepcopy(model).to(DTYPES[precision], memory_format=torch.channels_last)
    if compiled:  # the graph is captured here, which spares it the guards of each call
        model = torch.compile(model, mode="max-autotune-no-cudagraphs", dynamic=False)
    images = images.to(DTYPES[precision], memory_format=torch.channels_last)
    order = [ATTENTION_KERNELS[attention], SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.no_grad(), sdpa_kernel(order, set_priority=True):
        engine = Engine(*capture(partial(model, images)))
    torch.backends.cuda.matmul.allow_tf32 = False
    return engine


def _serve_compiled(network: Network, batch: int, precision: str, threads: int, gpu: Any, parent: Connection) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(threads)
    from torch._inductor.runtime.benchmarking import benchmarker

    measure = benchmarker.benchmark_gpu

    def measure_alone(*arguments: Any, **options: Any) -> Any:
        with gpu:
            return measure(*arguments, **options)

    benchmarker.benchmark_gpu = measure_alone
    engine = timm_engine(network.timm(), network.images(batch), precision, compiled=True)
    torch.cuda.empty_cache()
    parent.send(engine.logits)
    while parent.recv():
        parent.send(engine.time_a_round())


class CompiledEngine:
    """max-autotune takes minutes for each shape, so each has a process, and they take turns to measure kernels."""

    processes = multiprocessing.get_context("spawn")

    def __init__(self, network: Network, batch: int, precision: str, threads: int, gpu_lock: Any) -> None:
        self.child, end = self.processes.Pipe()
        self.processes.Process(target=_serve_compiled, args=(network, batch, precision, threads, gpu_lock, end)).start()

    def wait(self) -> None:
        self.logits = self.child.recv()

    def time_a_round(self) -> float:
        self.child.send(True)
        return self.child.recv()

    def close(self) -> None:
        self.child.send(False)
