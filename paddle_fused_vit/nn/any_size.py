"""Meets another image size on each call: the images are cut to whole patches, and the positions resampled.

A graph may leave the height and width open. They are then tensors, so nothing here branches on them.
"""

import math
import threading
from collections import OrderedDict
from typing import Any

import paddle
import paddle.nn.functional as F  # noqa: N812
from paddle import Tensor

from . import glue
from .custom_ops import cast, untraced

_MOST_TABLES = 8
_tables: OrderedDict[Any, Tensor] = OrderedDict()  # resampled ones, the latest last
_lock = threading.Lock()


def _is_known(images: Tensor) -> bool:
    return bool(min(images.shape[2:], default=-1) >= 0)


def count_patches(images: Tensor, patch: int) -> int:
    """-1 where a graph leaves that open."""
    return math.prod(side // patch for side in images.shape[2:]) if _is_known(images) else -1


def _antialiased_matrix(source: int, target: Any) -> Tensor:
    """Pillow's bicubic: Keys's kernel with a = -0.5, widened when it shrinks."""
    step = source / (paddle.zeros([], "float32") + (target if isinstance(target, int) else target.astype("float32")))
    centres = (paddle.arange(target).astype("float32") + 0.5) * step
    t = (paddle.arange(source).astype("float32") + 0.5 - centres[:, None]).abs() / step.clip(min=1)
    weights = paddle.where(t < 1, (1.5 * t - 2.5) * t * t + 1, -0.5 * (t - 1) * (t.clip(max=2) - 2) ** 2)
    return weights / weights.sum(1, keepdim=True)


def _interpolated_identity(source: int, target: Any) -> Tensor:
    identity = paddle.eye(source, dtype="float32").reshape([1, 1, source, source])
    return F.interpolate(identity, [target, source], mode="bicubic", align_corners=False)[0, 0]


def _resize_matrix(source: int, target: Any, resampling: str, like: Tensor) -> Tensor:
    """[target, source]. Two products with these are ten times as fast as interpolating the whole table."""
    if resampling == "antialiased":
        matrix = _antialiased_matrix(source, target)
    elif resampling == "paddle":
        matrix = _interpolated_identity(source, target)
    else:  # for one row, Paddle samples the edge and not the centre. The middle one of three has the same centre.
        matrix = _interpolated_identity(source, 3 * target).reshape([-1, 3, source])[:, 1]
    return matrix.to(like.place) if paddle.in_dynamic_mode() else matrix


def _resample(positions: Tensor, old: tuple[int, int], rows: Any, columns: Any, resampling: str) -> Tensor:
    positions, dim = cast(positions, paddle.float32), positions.shape[2]
    prefix = positions.shape[1] - old[0] * old[1]
    table = _resize_matrix(old[0], rows, resampling, positions) @ positions[0, prefix:].reshape([old[0], old[1] * dim])
    table = _resize_matrix(old[1], columns, resampling, positions) @ table.reshape([-1, old[1], dim])
    return paddle.concat([positions[:, :prefix], table.reshape([1, -1, dim])], 1)


def _resample_once(positions: Tensor, *arguments: Any) -> Tensor:
    """Tables are found by the checksum of what they were made from, so no write can leave a stale one."""
    key = (*glue.run_on_list("fused_vit_checksums", [positions]), positions.dtype, *positions.shape, *arguments)
    with _lock:
        table = _tables.pop(key, None)
    if table is None:
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            table = _resample(positions, *arguments)
    with _lock:
        _tables[key] = table
        if len(_tables) > _MOST_TABLES:
            _tables.popitem(last=False)
    table = table.detach()
    table.stop_gradient = positions.stop_gradient  # so that backward() still reaches the op, which refuses
    return table


@untraced
def fit(
    images: Tensor, positions: Tensor | None, grid: tuple[int, int], patch: int, pads: bool, resampling: str
) -> list[Any]:
    """The images, padded if the model `pads`, and the table for their patches from the one for a `grid`.

    `resampling` is bicubic, antialiased, or paddle for just what a stock foundation model does.
    """
    # Both come from one count of the rows and columns. With two, Paddle Inference's passes give wrong sizes.
    known = _is_known(images)
    height, width = images.shape[2:] if known else (paddle.shape(images)[axis].astype("int32") for axis in (2, 3))
    rows, columns = height // patch, width // patch
    rest = height % patch + width % patch
    if pads and (not known or rest):
        # Stock pads both sides, even one that fits. No clip: in Paddle Inference it does nothing to integers.
        more = (rest + 2 * patch - 1) // (2 * patch)
        rows, columns = rows + more, columns + more
        images = F.pad(cast(images, paddle.float32), [0, patch, 0, patch])[:, :, : rows * patch, : columns * patch]
    if positions is None or (known and ((rows, columns) == grid or rows * columns == 0)):
        return [images, positions]
    # On a GPU, a checksum would wait for the device, and a CUDA graph must resample by itself.
    cached = paddle.in_dynamic_mode() and positions.place.is_cpu_place()
    return [images, (_resample_once if cached else _resample)(positions, grid, rows, columns, resampling)]
