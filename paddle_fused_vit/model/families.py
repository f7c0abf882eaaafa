"""PaddleClas 2.6's plain ViTs as rows of data, and the specs that their arguments make."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, Literal

from .head import PATCH_MEAN, HeadLayer, Readout
from .processing import Preprocessing, pair
from .spec import ViTSpec

# Arguments that matter only for training, for PaddleClas's tools, or for its own kernels.
_IGNORED = frozenset(
    [
        "drop_rate",
        "attn_drop_rate",
        "drop_path_rate",
        "head_init_scale",
        "init_scale",
        "infer_add_softmax",
        "infer_model_name",
        "infer_output_key",
        "use_multilabel",
        "use_fused_attn",
        "use_fused_linear",
        "enable_linear_eval",
        "model_key",
        "model_ema",
        "sin_pos_emb",
        "args",
    ]
)


def vit_spec(
    *,
    img_size: int | tuple[int, int] = 224,
    patch_size: int = 16,
    in_chans: int = 3,
    class_num: int = 1000,
    embed_dim: int = 768,
    depth: int = 12,
    num_heads: int = 12,
    mlp_ratio: float = 4,
    qkv_bias: bool = False,
    qk_scale: float | None = None,
    norm_layer: str = "nn.LayerNorm",
    epsilon: float = 1e-5,
    **others: Any,
) -> ViTSpec:
    """From the arguments of PaddleClas's VisionTransformer."""
    if unknown := sorted(others.keys() - _IGNORED):
        raise TypeError(f"The fused ViT has no argument {unknown[0]!r}.")
    if norm_layer not in ("nn.LayerNorm", "paddle.nn.LayerNorm"):
        raise ValueError(f"norm_layer must be 'nn.LayerNorm', but got {norm_layer!r}.")
    spec = ViTSpec(
        img_size=pair(img_size),
        patch_size=patch_size,
        in_chans=in_chans,
        embed_dim=embed_dim,
        depth=depth,
        num_heads=num_heads,
        mlp_dim=int(embed_dim * mlp_ratio),
        scale=1,
        epsilon=epsilon,
        qkv_bias="qkv" if qkv_bias else "none",
        head=(HeadLayer("linear", "head", embed_dim, class_num),) if class_num > 0 else (),
    )
    return replace(spec, scale=qk_scale or spec.head_size**-0.5)


def distilled_spec(**arguments: Any) -> ViTSpec:
    spec = vit_spec(**arguments)
    head_dist = tuple(replace(layer, name="head_dist") for layer in spec.head)
    return replace(spec, prefix_tokens=("cls_token", "dist_token"), readout=Readout(0, 2), head_dist=head_dist)


def foundation_spec(
    *,
    pre_norm: bool = False,
    beit_blocks: bool = False,
    pos_embed: bool = True,
    drops_cls: bool = False,
    fc_norm: bool = False,
    conv_bias: bool = False,
    activation: Literal["gelu", "quick_gelu"] = "gelu",
    output_dim: int = 512,
    return_embed: bool = False,
    return_mean_embed: bool = False,
    init_values: float | None = None,
    **arguments: Any,
) -> ViTSpec:
    """The first five arguments stand for the tables that foundation_vit.py looks names up in."""
    spec = vit_spec(**arguments)
    head = tuple(replace(layer, name="head.fc_head") for layer in spec.head)
    if fc_norm:
        head = (HeadLayer("layer_norm", "head.fc_norm", outputs=spec.embed_dim), *head)
    if return_embed:  # the mean commutes with `proj`, and taken first it saves most of the work
        head_readout = Readout(int(drops_cls), 0, mean=True) if return_mean_embed else None
    else:  # stock pools before its fc_norm head and fails there; this is what that head asks for
        head_readout = PATCH_MEAN if fc_norm else None
    return replace(
        spec,
        foundation=True,
        patch_bias=conv_bias,
        pos_embed=pos_embed,
        any_size=None if beit_blocks else "pad",
        activation=activation,
        pre_norm_epsilon=1e-5 if pre_norm else None,
        layer_scale=beit_blocks,
        relative_bias=beit_blocks,
        readout=Readout(int(drops_cls), 0 if return_embed else 1),
        head_readout=head_readout,
        # Without classes, stock pools a second time, which leaves one number for each image.
        head=() if return_embed else head or (HeadLayer("mean" if drops_cls else "first", "head.pool"),),
        proj_dim=output_dim,
        project=return_embed,
    )


def cae_spec(
    *,
    init_values: float | None = 0.1,
    use_abs_pos_emb: bool = True,
    sin_pos_emb: bool = True,
    use_rel_pos_bias: bool = False,
    use_shared_rel_pos_bias: bool = False,
    use_mean_pooling: bool = True,
    lin_probe: bool = False,
    **arguments: Any,
) -> ViTSpec:
    if lin_probe:
        raise ValueError("lin_probe needs a layer that PaddleClas does not ship.")
    spec = vit_spec(**arguments)
    fc_norm = HeadLayer("layer_norm", "fc_norm", outputs=spec.embed_dim, epsilon=spec.epsilon)
    return replace(
        spec,
        qkv_bias="none" if spec.qkv_bias == "none" else "qv",
        pos_embed=use_abs_pos_emb or sin_pos_emb,
        layer_scale=bool(init_values and init_values > 0),
        relative_bias=use_rel_pos_bias,
        shared_relative_bias=use_shared_rel_pos_bias,
        final_norm=not use_mean_pooling,
        readout=PATCH_MEAN if use_mean_pooling else Readout(),
        pool=(fc_norm,) if use_mean_pooling else (),
    )


AESTHETIC = "CLIP_large_patch14_224_aesthetic"
NORMALIZE = HeadLayer("normalize", "normalize")


def aesthetic_spec(**arguments: Any) -> ViTSpec:
    """CLIP's class token, projected, normalised and scored."""
    spec = foundation_spec(**arguments)
    widths = {0: (768, 1024), 2: (1024, 128), 4: (128, 64), 6: (64, 16), 7: (16, 1)}
    scorer = [HeadLayer("linear", f"mlp.layers.{index}", *sizes) for index, sizes in widths.items()]
    projection = HeadLayer("linear", "fc_head", spec.embed_dim, 768, bias=False)
    return replace(spec, head=(), neck=(projection, NORMALIZE, *scorer))


HALF: dict[str, Any] = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_WEIGHTS = "https://paddle-imagenet-models-name.bj.bcebos.com/dygraph"


@dataclass(frozen=True)
class Family:
    make_spec: Callable[..., ViTSpec]
    url: str
    # What PaddleClas's configs state, if it ships any: fields of Preprocessing, and the short side for each crop.
    settings: dict[str, Any] | None = None
    short_sides: dict[int, int] = field(default_factory=dict)


_OPENCV_BILINEAR = {"interpolation": "bilinear", "antialias": False}
_PILLOW_BICUBIC = {"interpolation": "bicubic", "antialias": True}
_VIT = Family(vit_spec, _WEIGHTS + "/{}_pretrained.pdparams", _OPENCV_BILINEAR | HALF, {224: 256})
_DEIT = Family(vit_spec, _VIT.url, _PILLOW_BICUBIC | IMAGENET, {224: 256, 384: 438})
_DISTILLED = replace(_DEIT, make_spec=distilled_spec)
_FOUNDATION = Family(foundation_spec, _WEIGHTS + "/foundation_models/{}.pdparams")
_CLIP = replace(_FOUNDATION, settings=_DEIT.settings)
_CAE = replace(_VIT, make_spec=cae_spec)
_AESTHETIC = replace(
    _VIT,
    make_spec=aesthetic_spec,
    url="https://paddleclas.bj.bcebos.com/models/practical/pretrained/{}_pretrained.pdparams",
    settings=_OPENCV_BILINEAR | IMAGENET,
)


@dataclass(frozen=True)
class Row:
    family: Family
    arguments: dict[str, Any]


def _row(family: Family, size: tuple[int, int, int], **arguments: Any) -> Row:
    epsilon = 1e-5 if family in (_FOUNDATION, _CLIP, _AESTHETIC) else 1e-6
    common = {"qkv_bias": True, "epsilon": epsilon}
    return Row(family, dict(zip(("embed_dim", "depth", "num_heads"), size, strict=True)) | common | arguments)


_TINY, _SMALL, _BASE, _LARGE = (192, 12, 3), (384, 12, 6), (768, 12, 12), (1024, 24, 16)
_BEIT: dict[str, Any] = {"beit_blocks": True, "epsilon": 1e-6}

ZOO: dict[str, Row] = {
    "ViT_small_patch16_224": _row(_VIT, (768, 8, 8), mlp_ratio=3, qk_scale=768**-0.5, qkv_bias=False, epsilon=1e-5),
    "ViT_base_patch16_224": _row(_VIT, _BASE),
    "ViT_base_patch16_384": _row(_VIT, _BASE, img_size=384),
    "ViT_base_patch32_384": _row(_VIT, _BASE, img_size=384, patch_size=32),
    "ViT_large_patch16_224": _row(_VIT, _LARGE),
    "ViT_large_patch16_384": _row(_VIT, _LARGE, img_size=384),
    "ViT_large_patch32_384": _row(_VIT, _LARGE, img_size=384, patch_size=32),
    "DeiT_tiny_patch16_224": _row(_DEIT, _TINY),
    "DeiT_small_patch16_224": _row(_DEIT, _SMALL),
    "DeiT_base_patch16_224": _row(_DEIT, _BASE),
    "DeiT_base_patch16_384": _row(_DEIT, _BASE, img_size=384),
    "DeiT_tiny_distilled_patch16_224": _row(_DISTILLED, _TINY),
    "DeiT_small_distilled_patch16_224": _row(_DISTILLED, _SMALL),
    "DeiT_base_distilled_patch16_224": _row(_DISTILLED, _BASE),
    "DeiT_base_distilled_patch16_384": _row(_DISTILLED, _BASE, img_size=384),
    "CLIP_vit_base_patch32_224": _row(_FOUNDATION, _BASE, patch_size=32, pre_norm=True),
    "CLIP_vit_base_patch16_224": _row(_CLIP, _BASE, pre_norm=True, drops_cls=True),
    "CLIP_vit_large_patch14_224": _row(_CLIP, _LARGE, patch_size=14, pre_norm=True),
    "CLIP_vit_large_patch14_336": _row(_FOUNDATION, _LARGE, img_size=336, patch_size=14, pre_norm=True),
    AESTHETIC: _row(_AESTHETIC, _LARGE, patch_size=14, pre_norm=True),
    "BEiTv2_vit_base_patch16_224": _row(_FOUNDATION, _BASE, pos_embed=False, **_BEIT),
    "BEiTv2_vit_large_patch16_224": _row(_FOUNDATION, _LARGE, pos_embed=False, **_BEIT),
    "CAE_vit_base_patch16_224": _row(_FOUNDATION, _BASE, **_BEIT),
    "MOCOV3_vit_small": _row(_FOUNDATION, (384, 12, 12)),
    "MOCOV3_vit_base": _row(_FOUNDATION, _BASE),
    "MAE_vit_base_patch16": _row(_FOUNDATION, _BASE),
    "MAE_vit_large_patch16": _row(_FOUNDATION, _LARGE),
    "MAE_vit_huge_patch14": _row(_FOUNDATION, (1280, 32, 16), patch_size=14, fc_norm=True),
    "EVA_vit_giant_patch14": _row(_FOUNDATION, (1408, 40, 16), patch_size=14, mlp_ratio=4.3637, class_num=0),
    "cae_base_patch16_224": _row(_CAE, _BASE),
    "cae_large_patch16_224": _row(_CAE, _LARGE),
}


def suggest(name: str) -> str:
    by_lower_case = {known.lower(): known for known in ZOO}
    close = [by_lower_case[match] for match in get_close_matches(name.lower(), by_lower_case)]
    return f"Try {', '.join(close or ZOO)}."


def find(name: str) -> str:
    """The zoo's name for a PaddleClas model, given with or without Fused_."""
    plain = name.removeprefix("Fused_")
    if plain not in ZOO:
        raise ValueError(f"{name!r} is no plain ViT of PaddleClas. {suggest(plain)}")
    return plain


def spec_of(name: str, **arguments: Any) -> ViTSpec:
    row = ZOO[find(name)]
    spec = row.family.make_spec(**row.arguments | arguments)
    return replace(spec, preprocessing=preprocessing_of(name, spec.img_size))


def preprocessing_of(name: str, crop: tuple[int, int]) -> Preprocessing | None:
    """What PaddleClas's config for this name states. For some names it ships none."""
    family, origin = ZOO[find(name)].family, f"PaddleClas's stock config for {find(name)}"
    if family.settings is None:
        return None
    square = (crop[0], crop[0])
    return Preprocessing(family.short_sides.get(crop[0], crop[0]), square, **family.settings, origin=origin).at(crop)


def url_of(name: str, use_ssld: bool = False) -> str:
    url = ZOO[find(name)].family.url.format(find(name))
    return url.replace("_pretrained", "_ssld_pretrained") if use_ssld else url
