"""What our ONNX files say about themselves. It is a stored format; see docs/export.md."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..model.processing import Postprocessing, Preprocessing, Processing

KEY, FORMAT = "paddle_fused_vit", 2


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It has no postprocessing, and a classifier's `probabilities` are a softmax."""
    return fields | {"postprocessing": {"activation": "softmax"} if fields["kind"] == "classifier" else None}


@dataclass(frozen=True)
class Metadata:
    kind: str  # "classifier" or "features"
    precision: str
    processing: Processing

    def to_properties(self) -> dict[str, str]:
        before, after, labels = self.processing
        # The origin may be a path on the exporter's machine.
        settings = before and {key: value for key, value in asdict(before).items() if key != "origin"}
        fields = {"format": FORMAT, "kind": self.kind, "precision": self.precision, "preprocessing": settings}
        fields |= {"postprocessing": after and asdict(after), "labels": labels}
        return {KEY: json.dumps(fields, ensure_ascii=False)}

    @classmethod
    def from_properties(cls, properties: Mapping[str, str], origin: object) -> "Metadata":
        if KEY not in properties:
            raise ValueError(f"{origin} was not exported by paddle_fused_vit, so its preprocessing is unknown.")
        try:
            fields = dict(json.loads(properties[KEY]))
            if (version := fields["format"]) in (1, FORMAT):
                fields = _from_format_1(fields) if version == 1 else fields
                before, after, labels = fields["preprocessing"], fields["postprocessing"], fields["labels"]
                if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
                    raise ValueError("labels must be a list of text")
                processing = Processing(
                    None if before is None else Preprocessing(**before, origin=str(origin)),
                    None if after is None else Postprocessing(**after),
                    tuple(labels),
                )
                return cls(fields["kind"], fields["precision"], processing)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ValueError(f"The metadata of {origin} is damaged ({error}). Export it again.") from error
        raise ValueError(
            f"{origin} is in format {version}, but this paddle_fused_vit reads up to format {FORMAT}. Upgrade it."
        )
