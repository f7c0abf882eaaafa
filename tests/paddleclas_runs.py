"""What PaddleClas's tools do with a config: build, save, export and infer.

Its wheel has the models, operators and postprocessors, but not the engine that joins them.
"""

import copy
from pathlib import Path

import numpy as np
import paddle
import yaml
from helpers import forced_arguments, randomize
from paddleclas.deploy.python import postprocess, preprocess
from paddleclas.ppcls import arch
from paddleclas.ppcls.utils import config as config_tools
from samples import SMALL_SIZES

IMAGENET = {"scale": "1.0/255.0", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "order": ""}
SMALL_DEIT = {"name": "DeiT_tiny_patch16_224", "class_num": 10, **SMALL_SIZES}
SMALL_CLIP = {"name": "CLIP_vit_base_patch16_224", "return_embed": True, "return_mean_embed": True, **SMALL_SIZES}


def transforms(resize=None, crop=32, decode=None, **normalize):
    return [
        {"DecodeImage": {"to_rgb": True, "channel_first": False} | (decode or {})},
        {"ResizeImage": resize or {"resize_short": 40, "interpolation": "bicubic", "backend": "pil"}},
        *[{"CropImage": {"size": crop}}] * bool(crop),
        {"NormalizeImage": IMAGENET | normalize},
        {"ToCHWImage": None},
    ]


def classification(section=SMALL_DEIT, steps=None, after=None, **settings):
    return {
        "Global": settings,
        "Arch": section,
        "Infer": {"transforms": steps or transforms(), "PostProcess": after or {"name": "Topk", "topk": 5}},
    }


def retrieval(backbone=SMALL_CLIP, size=32, **gears):
    """As PP-ShiTu's, with no Infer section."""
    section = {
        "name": "RecModel",
        "infer_output_key": "features",
        "infer_add_softmax": False,
        "Backbone": backbone,
        "Neck": {"name": "FC", "embedding_size": 512, "class_num": 512},
        "Head": {"name": "ArcMargin", "embedding_size": 512, "class_num": 30, "margin": 0.2, "scale": 30},
    }
    if backbone["name"].startswith("CLIP"):
        section["BackboneStopLayer"] = {"name": "flatten"}
    steps = transforms({"size": size, "interpolation": "bicubic"}, crop=None)[:-1]
    return {
        "Global": {"eval_mode": "retrieval"},
        "Arch": section | gears,
        "DataLoader": {"Eval": {"Query": {"dataset": {"transform_ops": steps}}}},
    }


def write(config, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "utf-8")
    return path


def build(config, seed=0):
    """With random weights. The sizes in its sections are forced on stock's factories, which take none."""
    sizes = {}

    def without_sizes(node):
        if isinstance(node, dict):
            sizes.update({key: node[key] for key in node.keys() & SMALL_SIZES.keys()})
            return {key: without_sizes(value) for key, value in node.items() if key not in SMALL_SIZES}
        return list(map(without_sizes, node)) if isinstance(node, list) else node

    stock = without_sizes(config | {"Global": {"device": "cpu"}})
    with forced_arguments(**sizes):
        return randomize(arch.build_model(stock), seed)


def save(model, path):
    paddle.save(model.state_dict(), str(path))
    return path


class Deployed(paddle.nn.Layer):
    """A model with the choice of output and the activation that an export gives it."""

    def __init__(self, model, config):
        super().__init__()
        section = config["Arch"]
        self.model = model
        self.keys = [section[key] for key in ("infer_model_name", "infer_output_key") if key in section]
        if section.get("infer_output_key") == "features":
            self.model = copy.deepcopy(model)
            self.model.head = None
        self.activation = paddle.nn.Softmax() if section.get("infer_add_softmax", True) else paddle.nn.Identity()
        if config["Global"].get("use_multilabel"):
            self.activation = paddle.nn.Sigmoid()
        self.eval()

    def forward(self, x):
        x = self.model(x)
        for key in self.keys:
            x = x[key]
        return self.activation(x["logits"] if isinstance(x, dict) else x)


def save_graph(model, folder, shape=(None, 3, 32, 32), dtype="float32"):
    model = copy.deepcopy(model)
    model.eval()
    traced = paddle.jit.to_static(model, input_spec=[paddle.static.InputSpec(list(shape), dtype)], full_graph=True)
    paddle.jit.save(traced, str(folder / "inference"))
    return folder


def export(model, config, folder, size=32):
    save_graph(Deployed(model, config), folder, (None, 3, size, size))
    config_tools.dump_infer_config(config, str(folder / "inference.yml"))
    return folder


def prepared(steps, paths):
    operators, batch = preprocess.create_operators(copy.deepcopy(steps)), []
    for path in paths:
        value = Path(path).read_bytes()
        for operator in operators:
            value = operator(value)
        batch.append(value if value.shape[0] == 3 else value.transpose(2, 0, 1))
    return np.array(batch, np.float32)


def infer(model, config, paths):
    """Each picture's result; for a retrieval model, its vector of unit length."""
    section = config.get("Infer")
    steps = section["transforms"] if section else config["DataLoader"]["Eval"]["Query"]["dataset"]["transform_ops"]
    with paddle.no_grad():
        output = Deployed(model, config)(paddle.to_tensor(prepared(steps, paths))).numpy()
    if section is None:
        return output / np.linalg.norm(output, axis=1, keepdims=True)
    options = dict(section["PostProcess"])
    return getattr(postprocess, options.pop("name"))(**options)(output)
