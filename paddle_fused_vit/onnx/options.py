"""The choices of export and execution, apart from the code, so that --help need not import onnx."""

PRECISIONS = ("fp32", "fp16", "int8")
TARGETS = ("standard", "onnxruntime", "minimal")
OUTPUTS = ("logits", "features", "probabilities", "tokens")
OUTPUTS_IN_WORDS = ", ".join([*OUTPUTS, "blockN", "blockN_norm"])
DEFAULT_OUTPUTS = ("logits", "features")
PROVIDERS = ("auto", "cpu", "cuda", "tensorrt", "directml", "openvino")
