"""The choices of export and execution, apart from the code, so that --help need not import onnx."""

from collections.abc import Collection

PRECISIONS = ("fp32", "fp16", "int8")
TARGETS = ("standard", "onnxruntime", "minimal")
OUTPUTS = ("logits", "features", "probabilities", "tokens")
DEFAULT_OUTPUTS = ("logits", "features")
PROVIDERS = ("auto", "cpu", "cuda", "tensorrt", "directml", "openvino")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, but got {value!r}.")
