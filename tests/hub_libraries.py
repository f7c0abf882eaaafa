"""Has the real transformers and timm save small models and answer with them: hub_libraries.py FOLDER

It writes a folder and an .npy of prepared pictures for each case, and expected.json.
"""

import json
import sys
from pathlib import Path

import numpy as np
from samples import DINO, PHOTOS, TIMM_TINY, VIT_BASE, noise, photo

NAMES = {0: "cat", 1: "dog", 2: "0°"}
SIZE_32 = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
# `config` changes the model's, `processor` is the whole preprocessor_config.json, and `save` goes to save_pretrained.
TRANSFORMERS_CASES = {
    "vit": {},
    "multi-label": {"config": {"problem_type": "multi_label_classification"}},
    "regression": {"config": {"problem_type": "regression", "id2label": {0: "age"}}},
    "one logit": {"config": {"id2label": {0: "defect"}}},
    "quick gelu": {"config": {"hidden_act": "quick_gelu", "qkv_bias": False, "layer_norm_eps": 1e-3}},
    "shards": {"save": {"max_shard_size": "50KB"}},
    "keys of version 5": {"save": {"save_original_format": False}},
    "not square": {"config": {"image_size": [32, 48]}, "processor": SIZE_32 | {"size": {"height": 32, "width": 48}}},
    "one channel": {"config": {"num_channels": 1}, "processor": SIZE_32 | {"image_mean": [0.4], "image_std": [0.3]}},
    "backbone": {"model": "ViTModel"},
    "dinov2": {"model": "Dinov2Model", "processor": {"size": {"shortest_edge": 40}, "crop_size": 32}},
    "dinov2 keys of version 5": {"model": "Dinov2Model", "save": {"save_original_format": False}},
    "ViT's old processor": {"processor": {"feature_extractor_type": "ViTFeatureExtractor", "size": 32}},
    "unscaled pixels": {"processor": SIZE_32 | {"do_rescale": False, "image_mean": [120] * 3, "image_std": [60] * 3}},
    "a step turned off by null": {"processor": SIZE_32 | {"do_normalize": None}},
    "DeiT's processor": {"processor": {"image_processor_type": "DeiTImageProcessor", "size": 41, "crop_size": 32}},
    "Bit's processor": {"processor": {"image_processor_type": "BitImageProcessor", "size": 41, "crop_size": 32}},
    "ConvNext's processor": {"processor": {"image_processor_type": "ConvNextImageProcessor", "size": 32}},
    "ConvNext's crop_pct": {
        "processor": {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}, "crop_pct": 0.7}
    },
    **{
        f"{name}'s defaults": {
            "config": {"image_size": size, "patch_size": size // 4},
            "processor": {"image_processor_type": f"{name}ImageProcessor"},
        }
        for name, size in {"ViT": 224, "DeiT": 224, "Bit": 224, "ConvNext": 384}.items()
    },
}
# `model` goes to create_model, and `data` and `labels` to save_for_hf.
TIMM_CASES = {
    "timm": {"labels": list(NAMES.values())},
    "timm not square": {"model": {"img_size": (32, 56)}},
    "timm squashing": {"data": {"crop_mode": "squash", "crop_pct": 0.8, "interpolation": "bilinear"}},
    "timm one channel": {"model": {"in_chans": 1}, "data": {"mean": [0.4], "std": [0.3]}},
    "timm layer scale": {"model": {"init_values": 0.1, "drop_path_rate": 0.1}},
    "timm labels with gaps": {"labels": {2: "last", 0: "first"}},
    "timm integer labels": {"labels": [7, 8, 9]},
    "timm backbone": {"model": {"num_classes": 0}},
    "timm dynamic size": {"model": {"dynamic_img_size": True}, "data": {"input_size": (3, 48, 48)}},
    "timm flat config": {"flat": True},
}
WRAPPED = "timm saved by transformers"


def pictures():
    return [photo(), photo(PHOTOS[1]).resize((211, 333))]


def randomize(model):
    for name, tensor in model.named_parameters():
        spread = tensor[0].numel() ** -0.5 if tensor.ndim in (2, 4) else 0.2
        tensor.data.normal_(float("norm" in name and name.endswith("weight")), spread)
    return model.eval()


def run_transformers(folder, model="ViTForImageClassification", config=None, processor=SIZE_32, save=None):
    import transformers

    kind = getattr(transformers, model)
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 32, "patch_size": 8}
    settings = kind.config_class(**sizes | {"intermediate_size": 80, "id2label": NAMES} | (config or {}))
    randomize(kind(settings)).save_pretrained(folder, **save or {})
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))

    loaded, prepare = (
        kind.from_pretrained(folder),
        transformers.AutoImageProcessor.from_pretrained(folder, backend="pil"),
    )
    photos = [picture.convert("L") if settings.num_channels == 1 else picture for picture in pictures()]
    pixels = prepare(photos, return_tensors="pt").pixel_values
    if model.endswith("Model"):
        return pixels, loaded(pixels).last_hidden_state[:, 0].tolist()
    pipeline = transformers.pipeline("image-classification", loaded, image_processor=prepare)
    answers = [pipeline.postprocess({"logits": row[None]}, top_k=99) for row in loaded(pixels).logits]
    return pixels, [{entry["label"]: entry["score"] for entry in answer} for answer in answers]


def run_timm(folder, model=None, data=None, labels=None, flat=False):
    import timm
    import torch

    sizes = {} if flat else {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 4}
    made = randomize(timm.create_model("vit_tiny_patch16_224", **sizes | {"num_classes": 3} | (model or {})))
    timm.models._hub.save_for_hf(made, folder, {"label_names": labels}, safe_serialization=True, data_config=data)
    if flat:
        config = json.loads((folder / "config.json").read_text())
        config = config["pretrained_cfg"] | {"architecture": config["architecture"], "crop_pct": 0.7}
        (folder / "config.json").write_text(json.dumps(config | {"labels": (labels := list(NAMES.values()))}))

    loaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(loaded)
    mode, transform = "L" if settings["input_size"][0] == 1 else "RGB", timm.data.create_transform(**settings)
    pixels = torch.stack([transform(picture.convert(mode)) for picture in pictures()])
    if not loaded.num_classes:
        return pixels, loaded(pixels).tolist()
    by_index = labels if isinstance(labels, dict) else dict(enumerate(labels or ()))
    names = [str(by_index.get(index, index)) if labels else f"LABEL_{index}" for index in range(3)]
    return pixels, [dict(zip(names, row, strict=True)) for row in loaded(pixels).softmax(1).tolist()]


def run_timm_wrapper(folder):
    import transformers

    sizes = {"patch_size": 56, "embed_dim": 48, "depth": 2}
    settings = transformers.TimmWrapperConfig(
        architecture="vit_tiny_patch16_224",
        model_args=sizes,
        id2label=NAMES,
        problem_type="multi_label_classification",
        pretrained_cfg={"input_size": [3, 224, 224], "crop_pct": 0.9},
    )
    randomize(transformers.TimmWrapperForImageClassification(settings)).save_pretrained(folder)
    pipeline = transformers.pipeline("image-classification", str(folder))
    answers = [{entry["label"]: entry["score"] for entry in answer} for answer in pipeline(pictures())]
    return pipeline.image_processor(pictures()).pixel_values, answers


def run_published():
    """The first values for the cat, and for noise of another size."""
    import timm
    import torch
    import transformers

    size = (160, 256)
    wide = torch.from_numpy(noise(1, size))
    vit = transformers.ViTForImageClassification.from_pretrained(VIT_BASE)
    dino = transformers.AutoModel.from_pretrained(DINO)
    tiny, wide_tiny = (timm.create_model(f"hf_hub:{TIMM_TINY}", True, img_size=side).eval() for side in (224, size))

    def cat(name):
        prepare = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        return prepare(photo(), return_tensors="pt").pixel_values

    timm_cat = timm.data.create_transform(**timm.data.resolve_model_data_config(tiny))(photo())[None]
    outputs = {
        VIT_BASE: (vit(cat(VIT_BASE)).logits, vit(wide, interpolate_pos_encoding=True).logits),
        DINO: (dino(cat(DINO)).pooler_output, dino(wide).pooler_output),
        TIMM_TINY: (tiny(timm_cat), wide_tiny(wide)),
    }
    return {name: {"cat": a[0, :8].tolist(), "wide noise": b[0, :8].tolist()} for name, (a, b) in outputs.items()}


def main(folder):
    import torch

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    expected = run_published()
    for run, cases in (
        (run_transformers, TRANSFORMERS_CASES),
        (run_timm, TIMM_CASES),
        (run_timm_wrapper, {WRAPPED: {}}),
    ):
        for name, options in cases.items():
            pixels, expected[name] = run(folder / name, **options)
            np.save(folder / f"{name}.npy", pixels.numpy())
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
