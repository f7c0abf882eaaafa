"""Each way in that users have, timed as they would meet it: interfaces.py FOLDER_OF_JPEGS"""

import copy
import gc
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import yaml
from common import RESULTS, save
from PIL import Image

import paddle_fused_vit as pfv
from paddle_fused_vit.bench.case import Case
from paddle_fused_vit.sources.hub import download

BASE, TINY = "google/vit-base-patch16-224", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
Figures = Iterator[tuple[str, float]]


def medians_ms(*calls: Callable[[], Any], rounds: int) -> list[float]:
    """In turns, after one call each to warm up."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, spent in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            spent.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(spent[1:]) for spent in times]


def once_s(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_new_process(code: str) -> list[float]:
    memory = "import re, pathlib; status = pathlib.Path('/proc/self/status').read_text\n"
    memory += "def mb(key): return int(re.findall(key + r':\\s*(\\d+)', status())[0]) * 1024e-6"
    result = subprocess.run([sys.executable, "-c", f"{memory}\n{code}"], capture_output=True, text=True, check=True)
    return [float(number) for number in re.split(r"\s+", result.stdout.strip())]


def layers(stock: Any) -> Figures:
    x, tokens, block = paddle.randn([1, 3, 224, 224]), paddle.randn([1, 197, 768]), stock.blocks[0]
    yield "fuse ViT-B, s", once_s(lambda: pfv.fuse(stock))
    for name, source in (("ViT-B", BASE), ("ViT-tiny", TINY)):
        eager, static = pfv.load(source), paddle.jit.to_static(pfv.load(source), full_graph=True)
        watched = pfv.load(source)
        held = watched.parameters()  # as by an optimiser, so that each call reads them all
        yield from zip(
            (f"{name} eager, ms", f"{name} static, ms", f"{name} eager, its weights held elsewhere, ms"),
            medians_ms(*(partial(model, x) for model in (eager.forward, static, watched.forward)), rounds=30),
            strict=True,
        )
        del held

    def weights(*parts: Any) -> list[Any]:
        return [tensor for part in parts for tensor in (part.weight, part.bias)]

    ops = {
        "layer_norm": (block.norm1, weights(block.norm1)),
        "qkv_attention": (block.attn, [*weights(block.attn.qkv, block.attn.proj), 12]),
        "ffn": (block.mlp, weights(block.mlp.fc1, block.mlp.fc2)),
    }
    for name, (layer, arguments) in ops.items():
        yield f"ops.{name}, ms", medians_ms(partial(getattr(pfv.ops, name), tokens, *arguments), rounds=30)[0]
        paddle.base.core.set_num_threads(pfv.info()["threads"])
        yield f"stock {name}, ms", medians_ms(partial(layer, tokens), rounds=30)[0]
        paddle.base.core.set_num_threads(1)
        time.sleep(0.5)  # for its threads to stop spinning


def backbones(folder: Path) -> Figures:
    from paddleseg.models.backbones import ViT_base_patch16_224

    model, x = pfv.load(BASE), paddle.randn([1, 3, 224, 224])

    def loop_over_parts() -> Any:
        tokens = paddle.concat([model.cls_token, model.patch_embed(x)], 1) + model.pos_embed
        for block in model.blocks:
            tokens = block(tokens)
        return model.norm(tokens)

    calls: dict[str, Callable[[], Any]] = {
        "ViT-B forward_tokens, ms": partial(model.forward_tokens, x),
        "ViT-B forward_intermediates at four blocks, ms": partial(model.forward_intermediates, x, [2, 5, 8, 11]),
        "ViT-B as a loop over its parts, ms": loop_over_parts,
    }
    yield from zip(calls, medians_ms(*calls.values(), rounds=60), strict=True)

    paddle.save(model.state_dict(), str(folder / "backbone.pdparams"))
    stock = ViT_base_patch16_224(img_size=512, pretrained=str(folder / "backbone.pdparams"))
    stock.eval()
    start, fused, x = time.perf_counter(), pfv.fuse(stock), paddle.randn([1, 3, 512, 512])
    yield "fuse PaddleSeg's ViT-B, s", time.perf_counter() - start
    paddle.base.core.set_num_threads(pfv.info()["threads"])
    times = medians_ms(partial(stock, x), partial(fused, x), rounds=5)
    yield from zip(("stock PaddleSeg ViT-B at 512x512, ms", "fused PaddleSeg ViT-B at 512x512, ms"), times, strict=True)
    paddle.base.core.set_num_threads(1)
    time.sleep(0.5)


def save_sources(stock: Any, folder: Path) -> dict[str, list[Any]]:
    """ViT-B as each kind of source, with the arguments that name it."""
    transforms = [{"ResizeImage": {"size": 224}}, {"NormalizeImage": {"mean": [0.5] * 3, "std": [0.5] * 3}}]
    config = {"Arch": {"name": "ViT_base_patch16_224"}, "Infer": {"transforms": transforms}}
    (folder / "vit.yaml").write_text(yaml.safe_dump(config))
    paddle.save(stock.state_dict(), str(folder / "vit.pdparams"))
    for name, model in (("stock", stock), ("fused", pfv.fuse(stock))):
        scored = paddle.nn.Sequential(copy.deepcopy(model), paddle.nn.Softmax())
        scored.eval()
        paddle.jit.save(scored, str(folder / name / "inference"), [paddle.static.InputSpec([None, 3, 224, 224])])
        (folder / name / "inference.yml").write_text(yaml.safe_dump({"PreProcess": {"transform_ops": transforms}}))
    return {
        "a hub id": [BASE],
        "a hub folder": [download.fetch(BASE)],
        "a checkpoint and its config": [folder / "vit.pdparams", "--arch", folder / "vit.yaml"],
        "a stock export": [folder / "stock"],
        "a fused export": [folder / "fused"],
        "an ONNX file": [pfv.export_onnx(BASE, folder / "vit.onnx")],
    }


def starts(stock: Any, picture: str, folder: Path) -> Figures:
    sources = save_sources(stock, folder)
    os.sync()  # or writing them back competes with what is timed
    for name, arguments in (("a hub id", [BASE]), (".pdparams", [f"{folder}/vit.pdparams", f"{folder}/vit.yaml"])):
        load = f"import paddle_fused_vit as pfv; pfv.load(*{arguments})(paddle.zeros([1, 3, 224, 224]))"
        yield (
            f"load from {name} to first result, s",
            in_new_process(f"import time, paddle; t = time.time(); {load}; print(time.time() - t)")[0],
        )
    ours = ["-m", "paddle_fused_vit"]
    commands: dict[str, list[Any]] = {
        "python -c 'import paddle'": ["-c", "import paddle"],
        "command --help": [*ours, "--help"],
        "command export": [*ours, "export", BASE, "-o", folder / "again.onnx"],
    }
    commands |= {
        f"command predict from {name}": [*ours, "predict", *source, picture] for name, source in sources.items()
    }
    for name, command in commands.items():
        run = partial(subprocess.run, [sys.executable, *command], check=True, capture_output=True)
        yield f"{name}, s", medians_ms(run, rounds=3)[0] / 1e3


def pictures(paths: list[str], folder: Path) -> Figures:
    large = [str(folder / f"{index}.jpg") for index in range(24)]
    for source, target in zip(paths, large, strict=False):
        photo = np.asarray(Image.open(source).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC), np.float32)
        grain = np.random.default_rng(0).standard_normal((3000, 4000, 1), np.float32) * 3
        Image.fromarray((photo + grain).clip(0, 255).astype(np.uint8)).save(target, quality=90)
    x = paddle.randn([8, 3, 224, 224])
    for name, source, count in (("ViT-B", BASE, 48), ("ViT-tiny", TINY, 200)):
        model, predictor = pfv.load(source), pfv.Predictor(source)
        like_opencv = pfv.Predictor(source, preprocessing={"antialias": False})
        runs = {"model alone": (partial(model.forward, x), 8)}
        for kind, files in (("JPEGs", paths[:count]), ("12-megapixel JPEGs", large)):
            runs[f"Predictor on {kind}"] = (partial(predictor.predict, files), len(files))
            runs[f"Predictor on {kind}, resized as OpenCV does"] = (partial(like_opencv.predict, files), len(files))
        for (label, (_, size)), spent in zip(
            runs.items(), medians_ms(*(call for call, _ in runs.values()), rounds=2), strict=True
        ):
            yield f"{name} {label}, images/s", 1e3 * size / spent


def memory(paths: list[str]) -> Figures:
    code = f"import paddle_fused_vit as pfv; p = pfv.Predictor({TINY!r})\nfor n in (200, 2000):\n"
    code += f"    sum(1 for _ in p.iter_predict(({paths!r} * n)[:n])); print(mb('VmHWM'))"
    yield from zip(("peak after 200 pictures, MB", "peak after 2,000 pictures, MB"), in_new_process(code), strict=True)
    for precision in ("fp32", "int8", "weight_only_int4"):
        for name, make in (
            ("Predictor", "pfv.Predictor({})"),
            ("layer after drop_float_weights", "pfv.load({}); model.drop_float_weights()"),
        ):
            tiny, base = (make.format(f"{source!r}, precision={precision!r}") for source in (TINY, BASE))
            code = f"import paddle_fused_vit as pfv; model = {tiny}; first = model; before = mb('VmRSS')\n"
            code += f"model = {base}; print(mb('VmRSS') - before)"
            yield f"ViT-B {precision}, resident in a {name}, MB", in_new_process(code)[0]
    code = f"import paddle, paddle_fused_vit as pfv; m = pfv.load({TINY!r}, img_size=32)\n"
    code += "x = paddle.ones([1, 3, 32, 32])\n"
    code += "for n in (100, 10000):\n    all(m(x) is not None for _ in range(n)); print(mb('VmRSS'))"
    yield from zip(
        ("resident after 100 calls, MB", "resident after 10,000 more, MB"), in_new_process(code), strict=True
    )


def main() -> None:
    paths, case, figures = list(pfv.find_images(sys.argv[1])), Case(weights=BASE), {}
    stock = case.stock(case.vit())
    with tempfile.TemporaryDirectory() as name, paddle.no_grad():
        folder = Path(name)
        groups = (
            layers(stock),
            backbones(folder),
            starts(stock, paths[0], folder),
            pictures(paths, folder),
            memory(paths),
        )
        for group in groups:
            for label, value in group:
                figures[label] = float(f"{value:.3g}")
                print(f"{value:9.2f}  {label}", flush=True)
            gc.collect()
    save(RESULTS / "interfaces.json", command="python benchmarks/interfaces.py FOLDER", figures=figures)


if __name__ == "__main__":
    main()
