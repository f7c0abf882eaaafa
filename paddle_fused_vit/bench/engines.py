"""The engines that the package itself can time. An engine is set up once, in its own process."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..model.arrays import Array
from ..model.spec import ViT
from .case import Case


@dataclass(frozen=True)
class Running:
    run: Callable[[Array], Array]
    precision: str
    kernel: str = ""


@dataclass(frozen=True)
class Engine:
    name: str
    start: Callable[[Case, ViT], Running]
    precision: str | None = None  # what our kernels are asked for; None for a peer

    @property
    def ours(self) -> bool:
        return self.precision is not None


def _use_paddle(case: Case) -> None:
    import paddle

    paddle.set_device(case.device)
    paddle.base.core.set_num_threads(case.threads)  # importing Paddle has set one


def _calling(model: Callable[[Any], Any]) -> Callable[[Array], Array]:
    """From host memory to host memory, which also waits for a GPU."""
    import paddle

    def run(images: Array) -> Array:
        with paddle.no_grad():
            return model(paddle.to_tensor(images)).numpy()

    return run


def _start_stock(case: Case, vit: ViT) -> Running:
    _use_paddle(case)
    return Running(_calling(case.stock(vit)), "fp32")


def _start_fused(precision: str, interface: str, case: Case, vit: ViT) -> Running:
    import paddle

    from .. import load, set_num_threads

    paddle.set_device(case.device)
    set_num_threads(case.threads)
    model = load(vit, precision=precision)
    kernel = model.kernel
    if interface == "static":
        return Running(_calling(paddle.jit.to_static(model, full_graph=True)), *kernel)
    model.drop_float_weights()
    return Running(_calling(model.forward_tokens if interface == "tokens" else model), *kernel)


STOCK = Engine("PaddleClas", _start_stock)


def fused(precision: str, interface: str = "eager") -> Engine:
    """`interface` is eager, static, or tokens for forward_tokens."""
    name = f"fused {precision}" + ("" if interface == "eager" else f" ({interface})")
    return Engine(name, partial(_start_fused, precision, interface), precision)
