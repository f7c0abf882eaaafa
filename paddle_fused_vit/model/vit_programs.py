"""The programs of a ViT. Each computes only what its results need."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from .head import ALL_TOKENS, HeadLayer, Readout
from .layers import EVERY_TOKEN, Average, Keep, Layer, Output, Pool
from .program import INPUT, Program, ProgramBuilder
from .spec import ViTSpec


class Tap(NamedTuple):
    """All tokens after a block, and with `norm` after the final norm too."""

    block: int
    norm: bool = False


class Reading(NamedTuple):
    """Some tokens after the final norm, and how far they then go: nowhere, through the pool, or through the head."""

    readout: Readout
    through: Literal["pool", "head"] | None = None


TOKENS = Reading(ALL_TOKENS)


def features_of(spec: ViTSpec) -> Reading:
    """What forward_features gives."""
    return Reading(spec.readout, "pool")


def output_of(spec: ViTSpec) -> Reading:
    """What forward gives."""
    return Reading(spec.output_readout, "head")


def embedding_of(spec: ViTSpec) -> Reading:
    """What a Predictor embeds with and an export calls `features`: a classifier's features, or else the output."""
    return features_of(spec) if spec.classifies else output_of(spec)


def tapped_blocks(indices: int | Iterable[int], depth: int) -> list[int]:
    """As in timm, one number means that many last blocks, and a negative index counts from the end."""
    indices = indices.tolist() if hasattr(indices, "tolist") else indices  # an array or a tensor
    if not isinstance(indices, Iterable):
        if not 1 <= operator.index(indices) <= depth:
            raise ValueError(f"The model has {depth} blocks, so it can't give the last {indices}.")
        return list(range(depth - indices, depth))
    blocks = [operator.index(index) for index in indices]
    if not blocks or not all(-depth <= index < depth for index in blocks):
        raise ValueError(f"indices must name some of the model's {depth} blocks, but are {blocks}.")
    return [index % depth for index in blocks]


def vit_program(spec: ViTSpec, results: Mapping[str, Tap | Reading]) -> Program:
    """From images to these results, as outputs of these names."""
    builder = ProgramBuilder()
    stream = builder.add(INPUT, spec.embed_layer(), *spec.pre_norm_layers())
    after_block = []
    for index in range(1 + max(_last_block(spec, result) for result in results.values())):
        attention, ffn = spec.block_layers(index)
        if index == spec.depth - 1:  # it reads every token, but from here on only those that are asked for matter
            attention = replace(attention, keep=_tokens_needed(spec, results.values()))
        stream = builder.add(stream, attention, ffn)
        after_block.append(stream)

    for name, result in results.items():
        source = after_block[_last_block(spec, result)]
        if isinstance(result, Tap):
            builder.output(builder.add(source, *(spec.final_norm_layers() if result.norm else ())), name)
        else:
            builder.output(_add_reading(builder, source, spec, result), name)
    return builder.program()


def reading_program(spec: ViTSpec, reading: Reading, normalized: bool = False) -> Program:
    """From all tokens after the last block, or if they are `normalized` after the final norm."""
    builder = ProgramBuilder()
    builder.output(
        _add_reading(builder, INPUT, replace(spec, final_norm=False) if normalized else spec, reading), "output"
    )
    return builder.program()


def stem_program(spec: ViTSpec) -> Program:
    """From images to what the first block takes."""
    return spec.embed_layer(), *spec.pre_norm_layers(), Output()


def patches_program(spec: ViTSpec) -> Program:
    """From images to their projected patches, without prefix tokens or positions."""
    embed = replace(spec.embed_layer(), positions=None)
    return embed, Pool(mean=False, keep=Keep(len(embed.prefix))), Output()


def _last_block(spec: ViTSpec, result: Tap | Reading) -> int:
    return result.block if isinstance(result, Tap) else spec.depth - 1


def _tokens_needed(spec: ViTSpec, results: Iterable[Tap | Reading]) -> Keep:
    """Of the last block."""
    last = [result for result in results if _last_block(spec, result) == spec.depth - 1]
    readouts = [ALL_TOKENS if isinstance(result, Tap) else result.readout for result in last]
    if any(readout.length == 0 for readout in readouts):
        return EVERY_TOKEN
    return Keep(0, max(readout.first + readout.length for readout in readouts))


def _add_reading(builder: ProgramBuilder, tokens: int, spec: ViTSpec, reading: Reading) -> int:
    def layers(head: Sequence[HeadLayer]) -> list[Layer]:
        return [layer.to_layer() for layer in head]

    x, keep = tokens, Keep(reading.readout.first, reading.readout.length)
    for norm in spec.final_norm_layers():
        x, keep = builder.add(x, replace(norm, keep=keep)), EVERY_TOKEN
    if reading.readout.is_vector or keep != EVERY_TOKEN:
        x = builder.add(x, Pool(reading.readout.is_vector, keep))
    if reading.through is None:
        return x
    x = builder.add(x, *layers(spec.pool))
    if reading.through == "pool":
        return x

    if spec.distilled:
        first = builder.add(x, Pool(mean=True, keep=Keep(0, 1)), *layers(spec.head))
        x = builder.add(x, Pool(mean=True, keep=Keep(1, 1)), *layers(spec.head_dist), Average(first))
    else:
        x = builder.add(x, *layers(spec.head))
    return builder.add(x, *([spec.projection_layer()] if spec.project else []), *layers(spec.neck))
