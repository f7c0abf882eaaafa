"""The bounds in docs/precision.md: the logits of the real ViT-B/16, against stock PaddleClas in float32."""

import numpy as np
import paddle
from samples import PHOTOS, VIT_BASE

from paddle_fused_vit import find_images, sources
from paddle_fused_vit.bench.stock import build_stock
from paddle_fused_vit.model.arrays import relative_error
from paddle_fused_vit.model.program import to_text
from paddle_fused_vit.model.vit_programs import output_of, vit_program
from paddle_fused_vit.native import core, runner
from paddle_fused_vit.predict.images import prepare

LARGEST_ERROR = {"fp32": 1e-4, "bf16x3": 5e-4}
# By the number format that runs: relative L2, and the share of pictures that keep their top class.
BOUNDS = {
    "fp16": (0.0015, 0.995),
    "bf16": (0.007, 0.99),
    "int16": (0.002, 0.99),
    "int8": (0.025, 0.98),
    "weight_only_int8": (0.025, 0.98),
    "weight_only_int4": (0.13, 0.95),
}


def test_bounds_of_each_precision(monkeypatch, pytestconfig):
    """On two photographs, with every kernel of three precisions; or on --photos, with the kernels that users get."""
    folder, vit = pytestconfig.getoption("photos"), sources.read(VIT_BASE)
    images = np.stack(
        [prepare(path, vit.spec.preprocessing) for path in (find_images(folder) if folder else PHOTOS[:2])]
    )
    stock, program = build_stock(vit), vit_program(vit.spec, {"logits": output_of(vit.spec)})
    with paddle.no_grad():
        expected = np.concatenate([stock(paddle.to_tensor(image[None])).numpy() for image in images])

    broken = []
    print(f"\n{len(images)} pictures\nprecision, kernel: largest error, relative L2, same top-1")
    for precision in ("fp32", "bf16x3", "fp16", "bf16", "int8", "weight_only_int8", "weight_only_int4"):
        every_kernel = not folder and precision in ("fp32", "bf16", "int8")
        for runs_as, kernel in core.choices(precision)[: None if every_kernel else 1]:
            monkeypatch.setattr(
                runner, "to_text", lambda *given, kernel=kernel: to_text(*given).replace("\n", f" kernel={kernel}\n", 1)
            )
            logits = runner.PackedProgram(program, vit.weights, precision)(images)["logits"]
            largest, relative = np.abs(logits - expected).max(), relative_error(logits, expected)
            same = np.mean(logits.argmax(1) == expected.argmax(1))
            print(f"{precision}, {kernel}: {largest:.1e}, {relative:.4%}, {same:.1%}")
            if precision in LARGEST_ERROR:
                holds = largest <= LARGEST_ERROR[precision] and same == 1
            else:
                holds = relative <= BOUNDS[runs_as][0] and same >= BOUNDS[runs_as][1]
            broken += [(precision, kernel)] * (not holds)
    assert not broken
