"""The encoder of an exported graph that has our own op, from the program that the op holds."""

from typing import Any

from ....model.arrays import Array
from ....model.head import Readout
from ....model.layers import with_codes
from ....model.program import split_text, to_text
from ....model.quantized import dequantize
from ....model.spec import ViTSpec
from ....model.vit_programs import Reading, vit_program
from ....notice import notify
from .cursor import Cursor
from .graph import FUSED, program_text

Fields = dict[str, str]


def _readout(lines: list[Fields]) -> Readout:
    """From the layers after the last block."""
    first, length = map(int, next((line["keep"] for line in lines if "keep" in line), "0,0").split(","))
    return Readout(first, length, length != 1 and any(line.get("mean") == "1" for line in lines))


def _spec_for(lines: list[Fields], names: list[str], images: Array, has_positions: bool) -> ViTSpec:
    """The only spec that could have given these layers."""
    kinds = [line["layer"] for line in lines]
    embed, attention, ffn = (lines[kinds.index(kind)] for kind in ("embed", "attention", "ffn"))
    after_blocks = lines[len(kinds) - kinds[::-1].index("ffn") :]
    activation: Any = ffn["activation"]
    return ViTSpec(
        img_size=images.shape[2:],
        patch_size=int(embed["patch_size"]),
        in_chans=int(embed["channels"]),
        embed_dim=int(embed["dim"]),
        depth=kinds.count("attention"),
        num_heads=int(attention["heads"]),
        mlp_dim=int(ffn["hidden"]),
        scale=float(attention["scale"]),
        epsilon=float(attention["norm.epsilon"]),
        patch_bias="bias" in embed,
        prefix_tokens=tuple(names[int(index)] for index in embed.get("prefix", "").split(",") if index),
        pos_embed=has_positions,
        pre_norm_epsilon=float(lines[1]["epsilon"]) if kinds[1] == "norm" else None,
        activation=activation,
        qkv_bias="qv" if "q_bias" in attention else "qkv" if "qkv.bias" in attention else "none",
        layer_scale="projection.layer_scale" in attention,
        relative_bias="position_bias.table" in attention,
        shared_relative_bias="shared_position_bias.table" in attention,
        final_norm=after_blocks[0]["layer"] == "norm",
        readout=_readout(after_blocks),
    )


def _comparable(line: Fields) -> dict[str, object]:
    """Without the image size, which is the graph's to state, and with 1 equal to 1.0."""
    given = {key: value for key, value in line.items() if key not in ("height", "width")}
    return {key: float(value) if key == "scale" or key.endswith("epsilon") else value for key, value in given.items()}


def read_fused_encoder(ops: Cursor, images: Array) -> ViTSpec:
    op = ops.take(FUSED)
    _, _, stored, positions = op.operands
    header, *lines = split_text(program_text(op), ops.path)
    names = header["weights"].split(",")
    quantized = any("qkv.code_scales" in line for line in lines)
    try:
        spec = _spec_for(lines, names, images, positions is not None)
        program = vit_program(spec, {"output": Reading(spec.readout)})
        program = tuple(map(with_codes, program)) if quantized else program
        _, *expected = split_text(to_text(program, "auto", names), ops.path)
        is_plain = list(map(_comparable, lines)) == list(map(_comparable, expected))
    except (KeyError, IndexError, ValueError):
        is_plain = False
    if not is_plain:
        ops.refuse("its program is not that of one whole ViT encoder")

    weights = dict(zip(names, stored, strict=True))
    if quantized:
        notify(f"{ops.path} holds {header['precision']} weights. To run it as it was saved, pass that precision.")
    for name, shape in spec.encoder_shapes().items():
        if f"{name}_scale" in weights:
            weights[name] = dequantize(weights[name], weights.pop(f"{name}_scale"), shape[0])
    ops.weights |= weights if positions is None else weights | {"pos_embed": positions}
    return spec
