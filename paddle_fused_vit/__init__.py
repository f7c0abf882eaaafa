"""PaddleClas's Vision Transformers through fused kernels: `model = fuse(model)`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .installed import installed_folder

if _installed := installed_folder():
    __path__ = [_installed]

from .model.families import ZOO

if TYPE_CHECKING:
    from .model.processing import Postprocessing, Preprocessing
    from .nn import ops
    from .nn.factories import load, register
    from .nn.fuse import fuse
    from .nn.layer import FusedVisionTransformer
    from .onnx.export import export_onnx
    from .predict.finding import find_images
    from .predict.predictor import Predictor
    from .runtime import info, set_num_threads

# Loaded on first use, so that importing the package does not import Paddle.
_HOMES = {
    "FusedVisionTransformer": ".nn.layer",
    "fuse": ".nn.fuse",
    "load": ".nn.factories",
    "register": ".nn.factories",
    "export_onnx": ".onnx.export",
    "Predictor": ".predict.predictor",
    "Preprocessing": ".model.processing",
    "Postprocessing": ".model.processing",
    "find_images": ".predict.finding",
    "info": ".runtime",
    "set_num_threads": ".runtime",
} | {f"Fused_{name}": ".nn.factories" for name in ZOO}

__all__ = [
    "FusedVisionTransformer",
    "Postprocessing",
    "Predictor",
    "Preprocessing",
    "export_onnx",
    "find_images",
    "fuse",
    "info",
    "load",
    "ops",
    "register",
    "set_num_threads",
]
__all__ += [f"Fused_{name}" for name in ZOO]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module(".nn.ops", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
