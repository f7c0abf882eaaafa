"""A program is a flat list of layers. This builds one, and writes it as the text that the core reads."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from .layers import EVERY_TOKEN, Embed, Layer, Output, Resume, Weight, leaves, weights_of
from .precision import check_precision

Program: TypeAlias = tuple[Layer, ...]

FORMAT = 2  # of the text, which saved static models hold; see docs/formats.md
INPUT = -1  # stands for the program's input, among the places of layers


class ProgramBuilder:
    """Takes each result as a chain of layers from the input, and computes what chains share only once."""

    def __init__(self) -> None:
        self._layers: list[Layer] = []
        self._places: dict[tuple[int, Layer], int] = {}  # of each layer, by the place of its input
        self._current = INPUT

    def add(self, source: int, *layers: Layer) -> int:
        """Applies the layers to the result at `source`. Returns the place of theirs."""
        for layer in layers:
            if (source, layer) not in self._places:
                self._append(source, layer)
                self._places[source, layer] = self._current = len(self._layers) - 1
            source = self._places[source, layer]
        return source

    def output(self, source: int, name: str) -> None:
        self._append(source, Output(name))

    def program(self) -> Program:
        return tuple(self._layers)

    def _append(self, source: int, layer: Layer) -> None:
        if source != self._current:
            self._layers.append(Resume(source))
            self._current = source
        self._layers.append(layer)


def output_names(program: Program) -> list[str]:
    return [layer.name for layer in program if isinstance(layer, Output)]


def positions_of(program: Program) -> Weight | None:
    return program[0].positions if isinstance(program[0], Embed) else None


def packed_weights(program: Program) -> list[Weight]:
    """What the core packs: all but the positions."""
    return [weight for weight in weights_of(*program) if weight != positions_of(program)]


def to_text(program: Program, precision: str, weights: Sequence[str] | None = None) -> str:
    """`weights` names what the core will be given, in order. By default that is packed_weights(program)."""
    weights = packed_weights(program) if weights is None else weights
    index_of = {name: index for index, name in enumerate(weights)}

    def spell(value: Any) -> str:
        if isinstance(value, tuple):
            return ",".join(map(spell, value))
        return str(index_of[value] if isinstance(value, Weight) else int(value) if isinstance(value, bool) else value)

    def line(layer: Layer) -> str:
        kind = re.sub(r"\B(?=[A-Z])", "_", type(layer).__name__).lower()
        given = ((key, value) for key, value in leaves(layer) if key != "positions" and value not in ((), EVERY_TOKEN))
        return " ".join([f"layer={kind}", *(f"{key}={spell(value)}" for key, value in given)])

    header = f"format={FORMAT} precision={check_precision(precision)} weights={','.join(weights)}"
    return "\n".join([header, *map(line, program)])


def split_text(text: str, origin: object) -> list[dict[str, str]]:
    """The fields of the header, and then those of each layer."""
    lines = [dict(field.partition("=")[::2] for field in line.split()) for line in text.split("\n")]
    if (version := lines[0].get("format")) != str(FORMAT):
        raise ValueError(
            f"{origin} is in format {version}, but this paddle_fused_vit reads up to format {FORMAT}. Upgrade it."
        )
    return lines
