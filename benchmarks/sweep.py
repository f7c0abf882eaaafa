"""Named cases, each beside the fastest peer at its precision. Writes JSON and a chart."""

import argparse
import json
import statistics
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import peers
from common import RESULTS, run_case, save

from paddle_fused_vit.bench.case import Case
from paddle_fused_vit.bench.engines import STOCK, fused
from paddle_fused_vit.files import replacing
from paddle_fused_vit.model import families
from paddle_fused_vit.model.random_weights import random_weights
from paddle_fused_vit.model.spec import ViT
from paddle_fused_vit.native import core

DINO: dict[str, Any] = {
    "img_size": 518,
    "patch_size": 14,
    "embed_dim": 384,
    "num_heads": 6,
    "qkv_bias": True,
    "use_mean_pooling": False,
    "init_values": 0.1,
}


class DinoCase(Case):
    """PaddleClas has no DINOv2, but its CAE class can be given the same layers."""

    def vit(self) -> ViT:
        spec = families.cae_spec(**DINO)
        return ViT(spec, random_weights(spec))

    def stock(self, vit: ViT) -> Any:
        from paddleclas.ppcls.arch.backbone.model_zoo.cae import VisionTransformer

        model = VisionTransformer(**DINO)
        model.set_state_dict(dict(vit.weights))
        model.eval()
        return model


MODELS = {
    "DeiT-tiny": Case("DeiT_tiny_patch16_224"),
    "ViT-small": Case("ViT_small_patch16_224"),
    "ViT-B/16": Case("ViT_base_patch16_224"),
    "ViT-B/16-384": Case("ViT_base_patch16_384"),
    "ViT-B/32-384": Case("ViT_base_patch32_384"),
    "ViT-L/16": Case("ViT_large_patch16_224"),
    "ViT-L/32-384": Case("ViT_large_patch32_384"),
    "CLIP L/14": Case("CLIP_vit_large_patch14_224"),
    "BEiTv2-B": Case("BEiTv2_vit_base_patch16_224"),
    "DINOv2-S 518": DinoCase(),
}


@dataclass(frozen=True)
class Entry:
    model: str
    batch: int
    precision: str
    isa: str | None = None
    one_thread: bool = False
    slow_peers: bool = False  # stock, which runs long, and torch.compile, which compiles long
    quick: bool = False

    def __str__(self) -> str:
        return (
            f"{self.model}, batch {self.batch}, {self.precision}"
            + f", {self.isa}" * bool(self.isa)
            + ", 1 thread" * self.one_thread
        )


ENTRIES = [
    Entry("DeiT-tiny", 1, "auto", slow_peers=True, quick=True),
    Entry("DeiT-tiny", 32, "auto"),
    Entry("ViT-B/16", 1, "auto", slow_peers=True),
    Entry("ViT-B/32-384", 6, "auto"),
    Entry("ViT-L/16", 1, "auto"),
    Entry("BEiTv2-B", 6, "auto"),
    Entry("DINOv2-S 518", 1, "auto"),
    Entry("ViT-small", 6, "fp32", "avx512", one_thread=True),
    Entry("ViT-B/16-384", 1, "fp32", "avx512"),
    Entry("ViT-small", 1, "fp32", "avx2", quick=True),
    Entry("ViT-L/32-384", 1, "fp32", "avx2"),
    Entry("DeiT-tiny", 32, "bf16", quick=True),
    Entry("ViT-B/16", 1, "bf16", slow_peers=True),
    Entry("ViT-B/16-384", 1, "bf16", one_thread=True),
    Entry("CLIP L/14", 1, "bf16"),
    Entry("DeiT-tiny", 1, "int8", one_thread=True, quick=True),
    Entry("ViT-B/16", 6, "int8"),
    Entry("ViT-B/32-384", 1, "int8"),
    Entry("DINOv2-S 518", 1, "int8"),
    Entry("ViT-small", 1, "weight_only_int8"),
    Entry("ViT-small", 6, "weight_only_int4"),
    Entry("DeiT-tiny", 6, "bf16x3"),
    Entry("DeiT-tiny", 6, "fp16"),
]
PEER_PRECISION = {"bf16": "bf16", "int8": "int8", "weight_only_int8": "bf16", "weight_only_int4": "bf16"}


def run(entry: Entry, rounds: int) -> dict[str, Any]:
    precision = PEER_PRECISION.get(entry.precision, "fp32")
    tables = (peers.ONNX_RUNTIME, peers.OPENVINO, peers.TORCH if entry.slow_peers else {})
    rivals = [table[precision] for table in tables if precision in table]
    if precision == "fp32":
        rivals = [STOCK] * entry.slow_peers + [peers.PADDLE_INFERENCE, *rivals]
    threads = 1 if entry.one_thread else core.num_threads()
    case = replace(MODELS[entry.model], batch=entry.batch, threads=threads, isa=entry.isa)
    results = run_case(str(entry), case, [*rivals, fused(entry.precision), fused(entry.precision, "tokens")], rounds)
    *others, ours, all_tokens = results
    record = {"case": str(entry), "precision": entry.precision, "results": results}
    if timed := [result for result in others if "median_ms" in result]:
        best = min(timed, key=lambda result: result["median_ms"])
        ratios = [round(best["median_ms"] / result["median_ms"], 3) for result in (ours, all_tokens)]
        record |= {"fastest_peer": best["engine"], "ratio": ratios[0], "ratio_all_tokens": ratios[1]}
    return record


def summarize(records: list[dict[str, Any]]) -> dict[str, Any]:
    summary = {}
    for precision in dict.fromkeys(record["precision"] for record in records):
        group = [record for record in records if record["precision"] == precision]
        means = {
            key: round(statistics.geometric_mean(record[key] for record in group), 2)
            for key in ("ratio", "ratio_all_tokens")
        }
        summary[precision] = means | {"worst": min(record["ratio"] for record in group)}
    return summary


def draw(path: Path) -> None:
    from matplotlib import pyplot, rcParams

    document = json.loads(path.read_text())
    records = [record for record in document["cases"] if "ratio" in record]
    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8.5, 1 + 0.27 * len(records)), layout="constrained")
    colours = [f"C{list(document['summary']).index(record['precision'])}" for record in records]
    bars = axes.barh([record["case"] for record in records], [record["ratio"] for record in records], color=colours)
    axes.bar_label(
        bars, [f"{record['ratio']:.2f}x {record['fastest_peer']}" for record in records], padding=3, fontsize=8
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.4 * max(record["ratio"] for record in records)), ylim=(len(records) - 0.4, -0.6))
    axes.set_xlabel("Speed over the fastest peer on {processor}".format(**document["machine"]))
    with replacing(path.with_suffix(".svg")) as unfinished:
        figure.savefig(unfinished, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="four small cases")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("-o", "--output", type=Path, help="default: results/sweep.json, or nothing with --quick")
    arguments = parser.parse_args()
    records = list(
        map(partial(run, rounds=arguments.rounds), (entry for entry in ENTRIES if entry.quick or not arguments.quick))
    )
    summary = summarize([record for record in records if "ratio" in record])
    print(json.dumps(summary, indent=1))
    if output := arguments.output or (None if arguments.quick else RESULTS / "sweep.json"):
        save(output, command=f"python benchmarks/sweep.py --rounds {arguments.rounds}", summary=summary, cases=records)
        draw(output)


if __name__ == "__main__":
    main()
