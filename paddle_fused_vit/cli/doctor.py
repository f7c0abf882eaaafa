"""Each check returns what it found, or raises with the cure."""

import shutil
from argparse import Namespace
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np

from ..model import families, reference
from ..model.arrays import relative_error
from ..model.random_weights import random_weights
from ..model.spec import ViT
from ..onnx import providers
from ..runtime import info, installed_version
from .terminal import console


class _OptionalError(Exception):
    """Something that only some uses need."""


def _kernels() -> str:
    facts = info()
    if facts["isa"] is None:
        raise _OptionalError(facts["no_cuda_because"])
    return "tier {isa}, {threads} threads; auto runs {auto} on {kernel}".format(**facts)


def _paddle() -> str:
    if find_spec("paddle") is None:
        raise _OptionalError("not installed. fuse, load and bench need it: pip install paddlepaddle")
    if installed_version("paddlepaddle") and installed_version("paddlepaddle-gpu"):
        raise RuntimeError("paddlepaddle and paddlepaddle-gpu overwrite each other. Uninstall both, then install one.")
    import paddle

    device = f"CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "the CPU"
    return f"{paddle.__version__}, built for {device}"


def _needs_paddle_and_kernels() -> None:
    if find_spec("paddle") is None or info()["isa"] is None:
        raise _OptionalError("not used without Paddle and the kernels")


def _compiler() -> str:
    _needs_paddle_and_kernels()
    from ..nn import op_cache

    if found := shutil.which(op_cache.compiler()[0]):
        return found
    raise _OptionalError("none. Only building the ops needs one: install g++, or set CXX")


def _run_tiny_model(device: str) -> None:
    import paddle

    from ..nn.factories import load

    spec = families.vit_spec(img_size=32, embed_dim=64, depth=1, num_heads=2)
    vit, images = ViT(spec, random_weights(spec)), np.ones((1, 3, 32, 32), np.float32)
    paddle.set_device(device)
    error = relative_error(load(vit)(paddle.to_tensor(images)).numpy(), reference.forward(*vit, images))
    if not error < 1e-3:
        raise RuntimeError(f"a test model is off by {error:.2g}. Reinstall the package, and please report this.")


def _ops() -> str:
    _needs_paddle_and_kernels()
    from ..nn import op_cache

    _run_tiny_model("cpu")
    return f"built and tested, in {op_cache.cache_folder()}"


def _cuda() -> str:
    facts = info()
    if not facts["cuda"]:
        problem = RuntimeError if installed_version("paddlepaddle-gpu") else _OptionalError
        raise problem(f"not built, because {facts['no_cuda_because'].rstrip('.')}. For a GPU, see docs/gpu.md.")
    if not installed_version("paddlepaddle-gpu"):
        raise _OptionalError(f"built with CUDA {facts['cuda']}, but paddlepaddle-gpu is not installed")
    from ..nn import op_cache

    op_cache.open_build(for_gpu=True)  # raises the reason, where loading the ops would settle for the CPU
    _run_tiny_model("gpu")
    return f"built with CUDA {facts['cuda']}, and tested"


def _onnx_runtime() -> str:
    if conflict := providers.wheel_conflict():
        raise RuntimeError(conflict)
    if find_spec("onnxruntime") is None:
        raise _OptionalError("not installed. Checking and running ONNX files needs it: pip install onnxruntime")
    return (
        f"{installed_version(*providers.installed_wheels())}, with providers {', '.join(providers.listed_providers())}"
    )


_CHECKS: dict[str, Callable[[], str]] = {
    "CPU kernels": _kernels,
    "Paddle": _paddle,
    "compiler": _compiler,
    "Paddle ops": _ops,
    "CUDA": _cuda,
    "ONNX Runtime": _onnx_runtime,
}


def doctor(_: Namespace) -> int:
    out, problems = console(), 0
    for name, check in _CHECKS.items():
        try:
            verdict, text = "ok", check()
        except _OptionalError as absence:
            verdict, text = "-", str(absence)
        except Exception as error:
            verdict, text, problems = "PROBLEM", str(error), problems + 1
        out.print(f"{verdict:8}{name + ':':14}{text}", soft_wrap=True)
    return int(problems > 0)
