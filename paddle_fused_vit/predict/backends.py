"""What a Predictor runs on: the core on the CPU, a fused layer on a GPU, or an ONNX file."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from ..model.arrays import Array, Shape
from ..model.processing import Processing, to_scores
from ..model.spec import ViT
from ..model.vit_programs import embedding_of, features_of, output_of, vit_program
from ..notice import notify
from ..runtime import installed_version


class Backend(ABC):
    description: str  # what really runs
    input_shape: Shape
    processing: Processing  # as the source states it
    class_num: int  # 0 without a classifier
    batch_size: int

    @abstractmethod
    def scores(self, images: Array, activation: str) -> Array: ...

    @abstractmethod
    def features(self, images: Array) -> Array: ...


class _FusedBackend(Backend):
    def __init__(self, vit: ViT) -> None:
        self.spec = spec = vit.spec
        self.input_shape, self.processing, self.class_num = spec.input_shape, spec.processing, spec.logits

    @abstractmethod
    def _run(self, images: Array, through_head: bool) -> Array: ...

    def scores(self, images: Array, activation: str) -> Array:
        return to_scores(self._run(images, through_head=True), activation)

    def features(self, images: Array) -> Array:
        return self._run(images, through_head=embedding_of(self.spec) == output_of(self.spec))


class CpuBackend(_FusedBackend):
    """Needs no Paddle, and holds only the packed weights."""

    def __init__(self, vit: ViT, precision: str, threads: int | None) -> None:
        from ..native import core
        from ..native.runner import pack_together

        super().__init__(vit)
        spec, weights = vit
        programs = [vit_program(spec, {"output": reading}) for reading in (output_of(spec), features_of(spec))]
        self._output, self._features = pack_together(programs[0], programs[1], weights, precision)
        self._threads = threads
        self.description = "cpu, {} on {}".format(*core.choose(precision))
        self.batch_size = max(4, threads or core.num_threads())

    def _run(self, images: Array, through_head: bool) -> Array:
        return (self._output if through_head else self._features)(images, self._threads)["output"]


class GpuBackend(_FusedBackend):
    def __init__(self, vit: ViT, precision: str, place: str) -> None:
        from ..nn.factories import load

        super().__init__(vit)
        self._place = place
        self._model = load(vit, precision=precision).float().to(self._place)
        self._model.drop_float_weights()
        self.description = "cuda, {} on {}".format(*self._model.kernel)
        self.batch_size = 64

    def _run(self, images: Array, through_head: bool) -> Array:
        import paddle

        with paddle.no_grad():
            result = (self._model if through_head else self._model.forward_features)(
                paddle.to_tensor(images, place=self._place)
            )
        # Stacked on the host, since Paddle would do it on the current GPU.
        return np.stack([part.numpy() for part in result], 1) if isinstance(result, tuple) else result.numpy()


def _no_gpu_because() -> str | None:
    from ..native import core

    if not core.cuda_version():
        return f"paddle_fused_vit was built without CUDA, because {core.cuda_absence()}"
    if not installed_version("paddlepaddle-gpu"):
        return "paddlepaddle-gpu is not installed"
    import paddle

    return None if paddle.device.cuda.device_count() else "Paddle sees no GPU"


def fused_backend(vit: ViT, precision: str, provider: str, threads: int | None) -> Backend:
    if provider not in ("auto", "cpu", "cuda"):
        raise ValueError(
            f"The {provider} provider runs ONNX files. Export the model first, with paddle-fused-vit export."
        )
    reason = "" if provider == "cpu" else _no_gpu_because()
    if reason is None:
        import paddle

        return GpuBackend(vit, precision, paddle.get_device() if paddle.get_device().startswith("gpu") else "gpu:0")
    if provider == "cuda":
        raise RuntimeError(f"The model can't run on cuda: {reason}. See docs/gpu.md.")
    if reason == "Paddle sees no GPU":
        notify(f"{reason}. Falling back to the CPU.")
    return CpuBackend(vit, precision, threads)


class OnnxBackend(Backend):
    def __init__(self, path: Path, precision: str, provider: str, threads: int | None, batch_size: int | None) -> None:
        from ..onnx.metadata import Metadata
        from ..onnx.session import Session

        self._path, self._session = path, Session(path, provider, threads, batch_size or 8)
        native = self._session.native
        metadata = Metadata.from_properties(native.get_modelmeta().custom_metadata_map, path)
        if precision not in ("auto", metadata.precision):
            raise ValueError(
                f"{path} was exported in {metadata.precision}, so it can't run in {precision}. Export it again."
            )
        self.description = f"{self._session.provider}, {metadata.precision} on ONNX Runtime"
        self.input_shape = tuple(native.get_inputs()[0].shape[1:])
        self.processing = metadata.processing
        self.class_num = next(
            (out.shape[-1] for out in native.get_outputs() if out.name in ("logits", "probabilities")), 0
        )
        self.batch_size = self._session.fixed_batch or 8

    def _output(self, name: str, images: Array) -> Array:
        if name not in self._session.outputs:
            raise ValueError(f"{self._path} has no {name} output. Export it again with that among its outputs.")
        return self._session.run_batch({"images": images}, [name])[name]

    def scores(self, images: Array, activation: str) -> Array:
        exported = self.processing.postprocessing
        if "logits" not in self._session.outputs and exported and exported.activation == activation:
            return self._output("probabilities", images)
        return to_scores(self._output("logits", images), activation)

    def features(self, images: Array) -> Array:
        return self._output("features", images)
