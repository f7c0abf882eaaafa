"""A folder that PaddleClas, PaddleX or paddle.jit.save exported: a graph, its parameters and maybe a config."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ....model import families
from ....model.processing import Postprocessing
from ....model.spec import ViT, ViTSpec
from ...outputs import as_classifier
from ...overrides import Overrides
from .. import pdparams
from ..config import Config
from ..config_files import INFERENCE

PARAMETERS, GRAPHS = ".pdiparams", (".json", ".pdmodel")


def _graph_of(stem: Path) -> Path | None:
    parameters = Path(f"{stem}{PARAMETERS}")
    if not parameters.is_file():
        return None
    graphs = [graph for suffix in GRAPHS if (graph := parameters.with_suffix(suffix)).is_file()]
    if not graphs:
        raise FileNotFoundError(f"{parameters} is part of an exported model, but its .json or .pdmodel is missing.")
    if len(graphs) > 1:
        raise ValueError(f"{' and '.join(map(str, graphs))} both lie with one {PARAMETERS} file. Name one of them.")
    return graphs[0]


def find(path: Path) -> Path | None:
    """The graph that a path means: one of an export's files, their common stem, or their folder."""
    if path.is_file() and path.suffix in GRAPHS and path.name != "config.json":
        if not path.with_suffix(PARAMETERS).is_file() and path.stem == "inference":
            raise FileNotFoundError(f"{path} is part of an exported model, but its {PARAMETERS} file is missing.")
        return path if path.with_suffix(PARAMETERS).is_file() else None
    if path.is_file() and (path.suffix == PARAMETERS or path.name == INFERENCE):
        return _graph_of(path.with_suffix(""))
    if not path.is_dir():
        return None if pdparams.exists(path) else _graph_of(path)
    if Path(f"{path}{pdparams.SUFFIX}").is_file():
        return None
    if checkpoints := pdparams.in_folder(path):
        if exports := sorted(path.glob(f"[!.]*{PARAMETERS}")):
            raise ValueError(f"{path} holds a checkpoint and an export. Name {checkpoints[0]} or {exports[0]}.")
        return None
    for folder in (path, path / "inference"):
        stems = sorted(file.with_suffix("") for file in folder.glob(f"[!.]*{PARAMETERS}"))
        if len(stems) > 1:
            raise ValueError(f"{folder} holds several exported models. Name one of {', '.join(map(str, stems))}.")
        if stems:
            return _graph_of(stems[0])
    return next(filter(None, (find(path / f"inference{suffix}") for suffix in GRAPHS)), None)  # raises if one is alone


def _linear_layers(spec: ViTSpec) -> list[bool]:
    """Whether each one after the blocks has a bias."""
    return [layer.bias for layer in spec.head_layers if layer.op == "linear"] + [False] * spec.project


def _gives_logits(spec: ViTSpec, config: Config, path: Path) -> bool:
    """A bare name speaks only for a graph that has that model's own head."""
    if config.document or (chosen := config.architecture(None)).rec_model:
        return config.gives_scores
    named = families.spec_of(chosen.name, **chosen.arguments)
    if len(_linear_layers(spec)) > len(_linear_layers(named)):
        raise ValueError(f"{path} has layers that {chosen.name} lacks, such as a neck. Pass its config as arch.")
    return named.classifies and _linear_layers(spec) == _linear_layers(named)


def read(path: Path, given: Config | None, img_size: tuple[int, int] | None, overrides: Overrides) -> ViT:
    if find_spec("paddle") is None:
        raise ModuleNotFoundError("Reading an exported model needs PaddlePaddle: pip install paddlepaddle")
    from .reader import read_graph

    config = Config.for_graph(path, given)
    preprocessing = config and config.preprocessing(overrides)
    vit, activation = read_graph(path, img_size or (preprocessing.crop if preprocessing else None))
    if activation and config and config.gives_features:
        raise ValueError(f"{config.origin} is for features, but {path} ends in a {activation}.")
    # Without an activation, the graph does not show whether its last layer gives logits or features.
    if (
        activation
        or overrides.states_activation
        or overrides.labels
        or (config and _gives_logits(vit.spec, config, path))
    ):
        vit = as_classifier(vit)
    if config:
        vit = config.describe(vit, overrides)
    if vit.spec.classifies and (activation or (config and config.is_for_inference)):
        # An inference config's postprocessors take the graph's output as it is.
        after = replace(vit.spec.postprocessing or Postprocessing(), activation=activation or "none")
        vit = vit._replace(spec=replace(vit.spec, postprocessing=after))
    return vit
