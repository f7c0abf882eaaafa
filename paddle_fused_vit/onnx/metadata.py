"""What our ONNX files say about themselves. It is a stored format; see docs/export.md."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from ..spec import Preprocessing

KEY, FORMAT = "paddle_fused_vit", 1


@dataclass(frozen=True)
class Metadata:
    kind: str  # "classifier" or "features"
    precision: str
    preprocessing: Preprocessing | None
    labels: tuple[str, ...]

    def to_properties(self) -> dict[str, str]:
        return {KEY: json.dumps({"format": FORMAT, **asdict(self)}, ensure_ascii=False)}

    @classmethod
    def from_properties(cls, properties: Mapping[str, str], origin: object) -> "Metadata":
        if KEY not in properties:
            raise ValueError(f"{origin} was not exported by paddle_fused_vit, so its preprocessing is unknown.")
        try:
            fields = dict(json.loads(properties[KEY]))
            if (version := fields["format"]) == FORMAT:
                settings, labels = fields["preprocessing"], fields["labels"]
                if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
                    raise ValueError("labels must be a list of text")
                preprocessing = None if settings is None else Preprocessing(**settings)
                return cls(fields["kind"], fields["precision"], preprocessing, tuple(labels))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ValueError(f"The metadata of {origin} is damaged ({error}). Export it again.") from error
        raise ValueError(
            f"{origin} is in format {version}, but this paddle_fused_vit reads format {FORMAT}. Upgrade it."
        )
