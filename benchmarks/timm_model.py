from typing import Any

import numpy as np

from paddle_fused_vit.bench.unavailable import UnavailableError
from paddle_fused_vit.model.spec import ViT


def build_timm(vit: ViT) -> Any:
    """timm's own VisionTransformer with these weights, for the plain family."""
    import torch
    from timm.models.vision_transformer import VisionTransformer

    spec = vit.spec
    model = VisionTransformer(
        img_size=spec.img_size,
        patch_size=spec.patch_size,
        num_classes=spec.class_num,
        embed_dim=spec.embed_dim,
        depth=spec.depth,
        num_heads=spec.num_heads,
        mlp_ratio=spec.mlp_dim / spec.embed_dim,
    )
    if model.state_dict().keys() != vit.weights.keys():
        raise UnavailableError("timm's plain ViT has other layers than this model")
    arrays = {name: np.array(array.T if array.ndim == 2 else array, order="C") for name, array in vit.weights.items()}
    model.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    for layer in model.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.eps = spec.epsilon
    return model.eval()
