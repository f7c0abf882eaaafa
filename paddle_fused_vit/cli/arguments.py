import json
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from typing import Any

from ..files import user_path
from ..model.precision import PRECISIONS
from ..model.processing import ACTIVATIONS
from ..onnx import options


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a positive integer, but is {text!r}")
    return int(text)


def size(text: str) -> Any:
    """224, or 224x320 for height and width."""
    sides = tuple(map(positive, text.lower().split("x")))
    return sides if len(sides) > 1 else sides[0]


def arch(text: str) -> Any:
    return json.loads(text) if text.lstrip().startswith("{") else text


def _add_source(parser: ArgumentParser, also: str = "") -> None:
    kinds = "a .pdparams file, an exported folder, a PaddleClas model name, or a hub id or folder"
    parser.add_argument("source", help=kinds + also)
    parser.add_argument(
        "--arch", type=arch, help="a PaddleClas or PaddleX config, a PaddleClas model name, or an Arch section as JSON"
    )
    parser.add_argument("--prefix", help="which model, in a checkpoint that holds several")
    parser.add_argument("--img-size", type=size, metavar="N|HxW", help="run at another resolution")
    group = parser.add_argument_group("to override the model's own preprocessing")
    group.add_argument("--resize", type=size, metavar="N|HxW", help="the short side, or both, before the centre crop")
    group.add_argument("--mean", type=float, nargs=3, metavar=("R", "G", "B"), help="for pixels from 0 to 1")
    group.add_argument("--std", type=float, nargs=3, metavar=("R", "G", "B"))
    group.add_argument("--interpolation", choices=("bilinear", "bicubic"))
    group.add_argument("--backend", choices=("pil", "cv2"), help="whose resizing to match; cv2 does not antialias")
    group.add_argument("--channel-order", choices=("rgb", "bgr"), help="with bgr, --mean and --std start with blue")


def _add_classes(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("to override the model's own labels and postprocessing")
    group.add_argument(
        "--labels", type=user_path, help='a file of "index name" lines or of one name a line, JSON or YAML'
    )
    group.add_argument("--postprocessing", choices=ACTIVATIONS, help="what makes scores of the logits")
    group.add_argument("--threshold", type=float, help="report every class whose score reaches this")


def stated_processing(arguments: Namespace) -> dict[str, Any]:
    """The labels, preprocessing and postprocessing of the options above, as Predictor and export_onnx take them."""
    given = {key: value for key, value in vars(arguments).items() if value is not None}
    before: dict[str, Any] = {
        key: given[key] for key in ("resize", "mean", "std", "interpolation", "channel_order") if key in given
    }
    if "backend" in given:
        before["antialias"] = given["backend"] == "pil"
    after = {"activation": given.get("postprocessing"), "threshold": given.get("threshold")}
    after = {key: value for key, value in after.items() if value is not None}
    return {"labels": given.get("labels"), "preprocessing": before or None, "postprocessing": after or None}


def _add_runner(parser: ArgumentParser) -> None:
    _add_source(parser, ", or an .onnx file")
    parser.add_argument("--provider", choices=options.PROVIDERS, default="auto")
    parser.add_argument("--batch-size", type=positive)
    parser.add_argument("--threads", type=positive)


def _add_pictures(parser: ArgumentParser) -> None:
    _add_runner(parser)
    parser.add_argument("images", nargs="+", help="pictures, and folders to search through")
    parser.add_argument("--precision", choices=PRECISIONS, default="auto")


def _add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help="write JSON there, or to stdout")


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="paddle-fused-vit", description="PaddleClas's Vision Transformers on fused kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str, function: str | None = None) -> ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=(module, function or name))
        subparser.add_argument("--traceback", action="store_true", help="show where an error came from")
        return subparser

    predict = command("predict", ".pictures", "Classify pictures.")
    _add_pictures(predict)
    _add_classes(predict)
    predict.add_argument("--topk", type=positive, help="default: as the model's config says, or 5")
    predict.add_argument("-o", "--output", type=user_path, help="a .jsonl or .csv file")
    predict.add_argument("--format", choices=("table", "jsonl", "csv"), help="default: by the suffix, or a table")

    embed = command("embed", ".pictures", "Write a feature vector for each picture.")
    _add_pictures(embed)
    embed.add_argument("--normalize", action=BooleanOptionalAction, help="to unit length; default: as its config says")
    embed.add_argument("-o", "--output", type=user_path, help="a .npz, .jsonl or .csv file")
    embed.add_argument("--format", choices=("npz", "jsonl", "csv"), help="default: by the suffix, or JSON Lines")

    evaluate = command("eval", ".evaluate", "Measure accuracy and speed on labelled pictures.", "evaluate")
    _add_runner(evaluate)
    _add_classes(evaluate)
    evaluate.add_argument(
        "pictures", type=user_path, metavar="list", help='"path label" lines, or a folder for each class'
    )
    evaluate.add_argument("--root", type=user_path, help="where the list's paths start; default: its own folder")
    evaluate.add_argument("--precision", choices=PRECISIONS, nargs="+", help="beside fp32; default: bf16, int8")
    _add_json(evaluate)

    bench = command("bench", ".bench", "Check the fused model against stock PaddleClas, then time both.")
    bench.add_argument("--model", "--arch", help="a PaddleClas name, or the config of --weights; default: ViT-B/16")
    bench.add_argument("--weights", help="a .pdparams file, an exported folder, or a hub id or folder; default: random")
    bench.add_argument("--batch", type=positive, nargs="+", default=[1])
    bench.add_argument(
        "--precision", choices=PRECISIONS, nargs="+", help="default: auto, bf16, int8; with --images, all"
    )
    bench.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    bench.add_argument("--threads", type=positive, help="for every engine; default: all cores")
    bench.add_argument("--rounds", type=positive, default=5, help="turns for each engine")
    bench.add_argument("--images", metavar="FOLDER|LIST", help="measure error and agreement on these pictures")
    bench.add_argument("--root", help="where the list's paths start; default: its own folder")
    bench.add_argument("--static", action="store_true", help="also time the model after to_static")
    bench.add_argument("--profile", action="store_true", help="also show each stage's time and rate on the CPU")
    _add_json(bench)

    export = command("export", ".onnx_files", "Write a checked ONNX file.")
    _add_source(export)
    _add_classes(export)
    export.add_argument("-o", "--output", type=user_path, required=True)
    export.add_argument("--precision", choices=options.PRECISIONS, default="fp32")
    export.add_argument("--batch-size", type=positive, help="default: dynamic")
    export.add_argument(
        "--outputs", nargs="+", default=options.DEFAULT_OUTPUTS, metavar="NAME", help=options.OUTPUTS_IN_WORDS
    )
    export.add_argument("--target", choices=options.TARGETS, default="standard")
    export.add_argument("--allow-untrained", action="store_true", help="even if the weights were never trained")

    inspect = command("inspect", ".onnx_files", "Describe any ONNX file.")
    inspect.add_argument("--profile", action="store_true", help="also time each kind of op on the CPU")
    compare = command("compare", ".onnx_files", "Run an ONNX file on each available provider.")
    for subparser in (inspect, compare):
        subparser.add_argument("file", type=user_path)
        subparser.add_argument("--batch", type=positive, default=1, help="where the file leaves it open")

    command("doctor", ".doctor", "Check the installation, and build the Paddle ops ahead of time.")
    return parser
