"""Where the core's tests run: this processor, software models of other hardware, or a real GPU."""

import ctypes
import importlib
import sys
from dataclasses import dataclass, replace

import numpy as np

from paddle_fused_vit.model.head import ALL_TOKENS
from paddle_fused_vit.model.layers import Output
from paddle_fused_vit.model.precision import PRECISIONS
from paddle_fused_vit.model.program import packed_weights, positions_of, to_text
from paddle_fused_vit.model.vit_programs import Reading, vit_program

CPU = -1
GUARD = 64  # floats after the output that must stay as they were


class HostMemory:
    """Also the emulated GPU's. ASan guards both ends of each copy."""

    stream = 0x57

    def put(self, array):
        copy = np.array(array, order="C")
        return copy, copy.ctypes.data

    def get(self, holder):
        return holder


class TorchMemory:
    stream = 0

    def __init__(self, place):
        self.place = place

    def put(self, array):
        import torch

        tensor = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8)).to(self.place)
        return tensor, tensor.data_ptr()

    def get(self, holder):
        return holder.cpu().numpy().view(np.float32)


@dataclass(frozen=True)
class Target:
    core: object
    memory: object
    device: int
    precision: str = "fp32"
    kernel: str | None = None
    reversed: bool = False  # the emulated GPU's thread order

    def __str__(self):
        card = f"-gpu{self.device}" if self.device > 0 else ""
        return f"{self.precision}-{self.kernel}{card}{'-reversed' * self.reversed}"

    @property
    def fixed_point(self):
        """Whether 16-bit integers stand in for bfloat16."""
        return self.precision == "bf16" and any(part in (self.kernel or "") for part in ("int16", "vnni"))

    def model(self, text, weights, **sharing):
        return Model(self, text.replace("\n", f" kernel={self.kernel}\n", 1) if self.kernel else text, weights, sharing)

    def program(self, program, weights, **sharing):
        model = self.model(
            to_text(program, self.precision), [weights[name] for name in packed_weights(program)], **sharing
        )
        model.positions = weights.get(positions_of(program))
        return model

    def layer(self, layer, weights):
        return self.program((layer, Output()), weights)

    def encoder(self, spec, weights, readout=ALL_TOKENS):
        return self.program(vit_program(spec, {"output": Reading(readout)}), weights)


class Model:
    positions = None

    def __init__(self, target, text, weights, sharing):
        self.target = target
        held = [self._hold(weight) for weight in weights]
        self.native = target.core.Model(text, [raw for _, raw in held], target.device, **sharing)

    def _hold(self, array):
        holder, address = self.target.memory.put(array)
        return holder, (address, array.dtype.name, array.shape)

    def __call__(self, x):
        (output,) = self.outputs(x)
        return output

    def outputs(self, x):
        """Runs on outputs and a workspace that are full of NaN."""
        core, memory = self.target.core, self.target.memory
        if state := emulated_state(core):
            state.reversed = self.target.reversed
        held, positions = self._hold(x), (None, None) if self.positions is None else self._hold(self.positions)
        call = core.Call(held[1], positions[1], memory.stream)
        shapes, workspace_bytes = self.native.plan(call)
        outputs = [memory.put(np.full(np.prod(shape) + GUARD, np.nan, np.float32)) for shape in shapes]
        _workspace, workspace_address = memory.put(np.full(workspace_bytes, 0xFF, np.uint8))
        self.native.run(call, [address for _, address in outputs], workspace_address, workspace_bytes)
        results = [np.split(memory.get(output), [-GUARD]) for output, _ in outputs]
        assert all(np.isnan(guard).all() for _, guard in results)
        return [values.reshape(shape) for (values, _), shape in zip(results, shapes, strict=True)]


class EmulatedState(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in [
            "reversed",
            "capturing",
            "faulty",
            "library_version",
            "launches",
            "default_stream_launches",
            "allocations",
            "synchronisations",
            "current_device",
        ]
    )


def emulated_state(core):
    if core.__name__ != "_emulated":
        return None
    function = ctypes.CDLL(core.__file__).emulated_state
    function.restype = ctypes.POINTER(EmulatedState)
    return function().contents


def _all_kernels(base, precisions=PRECISIONS[1:]):
    return [
        replace(base, precision=precision, kernel=kernel)
        for precision in precisions
        for _, kernel in base.core.choices(precision, "float32", base.device)
    ]


def find_targets(kind, build_folder):
    if kind == "cpu":
        from paddle_fused_vit.native import core

        return _all_kernels(Target(core, HostMemory(), CPU))
    sys.path.insert(0, build_folder)
    core = importlib.import_module("_native" if kind == "gpu" else "_emulated")
    if kind == "gpu":
        import torch

        modern = torch.cuda.get_device_capability() >= (8, 0)
        return _all_kernels(Target(core, TorchMemory("cuda"), 0), PRECISIONS[1:] if modern else ("fp32", "fp16"))
    if kind == "emulated-cpu":  # the rounding modes of the float32 engines are the same code as fp32
        native = [target for target in _all_kernels(Target(core, HostMemory(), CPU)) if target.precision != "fp16"]
        return [t for t in native if t.kernel == "amx" or "vnni" in t.kernel or t.precision in ("fp32", "int8")]
    memory = TorchMemory("cpu") if kind == "rehearsal" else HostMemory()
    ampere, turing = _all_kernels(Target(core, memory, 0)), _all_kernels(Target(core, memory, 1), ["fp16"])
    forced = [t for t in ampere if t.kernel != "cuda" or t.precision == "fp32"] + turing
    return [replace(target, reversed=order) for target in forced for order in (False, True)]
