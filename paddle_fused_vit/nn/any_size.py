"""Meets another image size, as PaddleClas's foundation models and DINOv2 do."""

from typing import Any

import paddle
import paddle.nn.functional as F  # noqa: N812
from paddle import Tensor

from .custom_ops import cast, untraced


def _resize_matrix(source: int, target: Any, like: Tensor) -> Tensor:
    """[target, source]. Two products with these are ten times as fast as interpolating the whole table."""
    identity = paddle.eye(source, dtype="float32").reshape([1, 1, source, source])
    if paddle.in_dynamic_mode():
        identity = identity.to(like.place)
    return F.interpolate(identity, [target, source], mode="bicubic", align_corners=False)[0, 0]


@untraced
def fit(images: Tensor, positions: Tensor | None, grid: tuple[int, int], patch: int, pads: bool) -> list[Any]:
    """The images, padded if the model `pads`, and the position table for their patches.

    A graph may leave the height and width open. They are then tensors, so nothing here branches on them.
    """
    known = min(images.shape[2:]) >= 0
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
    positions, dim = cast(positions, paddle.float32), positions.shape[2]
    prefix = positions.shape[1] - grid[0] * grid[1]
    table = _resize_matrix(grid[0], rows, positions) @ positions[0, prefix:].reshape([grid[0], grid[1] * dim])
    table = _resize_matrix(grid[1], columns, positions) @ table.reshape([-1, grid[1], dim])
    return [images, paddle.concat([positions[:, :prefix], table.reshape([1, -1, dim])], 1)]
