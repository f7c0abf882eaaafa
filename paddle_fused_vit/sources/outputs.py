"""A last linear layer gives logits in one model and features in another. These say which."""

from dataclasses import replace

from ..model.head import HeadLayer
from ..model.spec import ViT


def as_classifier(vit: ViT) -> ViT:
    """The last linear layer becomes the head, and all before it gives the features."""
    spec, weights = vit
    if spec.classifies:
        return vit
    projection = (HeadLayer("linear", "proj", spec.embed_dim, spec.proj_dim, bias=False),) if spec.project else ()
    layers = spec.pool + spec.head + projection + spec.neck
    if spec.distilled:
        raise ValueError("Only Paddle can run a classifier after a distilled DeiT's two heads. Build it and fuse it.")
    if not layers or layers[-1].op != "linear":
        raise ValueError("The model is said to classify, but it does not end in a linear layer.")
    pool = tuple(replace(layer, name=f"features.{index}") for index, layer in enumerate(layers[:-1]))
    head = (replace(layers[-1], name="head"),)
    stored = {**weights, "proj.weight": weights["proj"]} if spec.project else weights
    renamed = {
        new: stored[old]
        for before, after in zip(layers, pool + head, strict=True)
        for old, new in zip(before.weight_shapes(), after.weight_shapes(), strict=True)
    }
    spec = replace(spec, readout=spec.output_readout, head_readout=None, proj_dim=0, project=False)
    encoder = {name: weights[name] for name in spec.encoder_shapes()}
    return ViT(replace(spec, pool=pool, head=head, neck=()), encoder | renamed)


def as_features(vit: ViT) -> ViT:
    """The output is features, even where it comes from the ViT's own head. Flattening a vector changes nothing."""
    if not vit.spec.classifies:
        return vit
    return vit._replace(spec=replace(vit.spec, neck=(HeadLayer("flatten", "flatten"),), labels=()))
