"""ONNX export and execution. None of it needs Paddle or the native core."""
