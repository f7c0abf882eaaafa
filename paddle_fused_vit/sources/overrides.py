"""The labels, preprocessing and postprocessing that a caller states, which go before the source's own."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ..files import user_path
from ..model.arrays import Shape
from ..model.processing import Postprocessing, Preprocessing, Processing, per_channel
from .labels import Names, for_classes, read_labels, to_names

LabelsArgument: TypeAlias = str | os.PathLike[str] | Sequence[str] | Mapping[Any, str] | None
PreprocessingArgument: TypeAlias = Preprocessing | Mapping[str, Any] | None
PostprocessingArgument: TypeAlias = Postprocessing | Mapping[str, Any] | str | None

UNKNOWN_PREPROCESSING = (
    "Nothing states how this model's pictures are prepared. Pass its config as arch, "
    "or its resize, mean and std as preprocessing."
)
UNKNOWN_POSTPROCESSING = (
    "Nothing states what this model's one logit means. Pass its config as arch, or sigmoid or none as postprocessing."
)


@dataclass(frozen=True)
class Overrides:
    labels: Names | None = None
    preprocessing: PreprocessingArgument = None
    postprocessing: Postprocessing | Mapping[str, Any] | None = None  # a dict changes fields of the source's own
    tensors_only: bool = False  # the caller wants the network, so a fault in what surrounds it is no error

    @classmethod
    def of(
        cls, labels: LabelsArgument, preprocessing: PreprocessingArgument, postprocessing: PostprocessingArgument
    ) -> "Overrides":
        names = None
        if labels is not None:
            names = read_labels(user_path(labels)) if isinstance(labels, str | os.PathLike) else to_names(labels)
        if not isinstance(preprocessing, Preprocessing | Mapping | None):
            raise TypeError(
                f"preprocessing is a Preprocessing or a dict, not {preprocessing!r}. A config goes in arch."
            )
        if isinstance(postprocessing, str):
            postprocessing = {"activation": postprocessing}
        if not isinstance(postprocessing, Postprocessing | Mapping | None):
            raise TypeError(
                f"postprocessing is an activation's name, a Postprocessing or a dict, not {postprocessing!r}."
            )
        return cls(names, preprocessing, postprocessing)

    @property
    def states_activation(self) -> bool:
        """Which says that the model's output is logits, and what they mean."""
        given = self.postprocessing
        return not given.normalize if isinstance(given, Postprocessing) else "activation" in (given or ())

    @property
    def _states_whole_preprocessing(self) -> bool:
        given = self.preprocessing
        return isinstance(given, Preprocessing) or {"resize", "mean", "std"} <= set(given or ())

    def own_preprocessing(self, read: Callable[[], Preprocessing | None], origin: object) -> Preprocessing | None:
        """Reads the source's own. One that we can't reproduce is an error, unless the caller replaces it."""
        try:
            own = read()
        except (ValueError, TypeError) as error:
            if self._states_whole_preprocessing or self.tensors_only:
                return None
            raise ValueError(
                f"Can't reproduce the preprocessing in {origin}: {error} "
                "To replace it, pass resize, mean and std as preprocessing."
            ) from error
        return own and replace(own, origin=str(origin))

    def apply(self, own: Processing, input_shape: Shape, class_num: int) -> Processing:
        """`class_num` is 0 for a model without a classifier."""
        return Processing(
            self._choose_preprocessing(own.preprocessing, input_shape),
            self._choose_postprocessing(own.postprocessing, class_num),
            own.labels if self.labels is None else for_classes(self.labels, class_num),
        )

    def _choose_preprocessing(self, own: Preprocessing | None, input_shape: Shape) -> Preprocessing | None:
        channels, height, width = input_shape
        chosen = self.preprocessing or own
        if isinstance(chosen, Mapping):
            fields: dict[str, Any] = dict(chosen) | {
                key: per_channel(chosen[key], channels) for key in ("mean", "std") if key in chosen
            }
            if own:
                origin = f"{own.origin}, with {', '.join(fields)} from the arguments"
                chosen = replace(own, origin=origin, **fields)
            elif self._states_whole_preprocessing:
                fields.setdefault("crop", (height, width))
                chosen = Preprocessing(**fields)
            else:
                raise ValueError(UNKNOWN_PREPROCESSING)
        if chosen and (len(chosen.mean), *chosen.crop) != (channels, height, width):
            raise ValueError(
                f"The model takes {channels} channels of {height}x{width}, but the preprocessing gives "
                f"{len(chosen.mean)} of {chosen.crop[0]}x{chosen.crop[1]}. For another size, pass img_size."
            )
        return chosen

    def _choose_postprocessing(self, own: Postprocessing | None, class_num: int) -> Postprocessing | None:
        # Softmax is what PaddleClas, timm and transformers apply unless told otherwise. Of one logit it is always 1.
        chosen = own or (Postprocessing("softmax") if class_num > 1 else None)
        if isinstance(self.postprocessing, Postprocessing):
            chosen = self.postprocessing
        elif self.postprocessing:
            if chosen is None and class_num and not self.states_activation:
                raise ValueError(UNKNOWN_POSTPROCESSING)
            if chosen and self.postprocessing.get("activation", chosen.activation) != chosen.activation:
                chosen = replace(chosen, threshold=None)  # it was for other scores
            chosen = replace(chosen or Postprocessing(), **self.postprocessing)
        if chosen is None or (chosen.activation == "softmax" and class_num == 1):
            return None
        if not class_num:
            return Postprocessing(normalize=True) if chosen.normalize else None
        if chosen.threshold and len(chosen.threshold) not in (1, class_num):
            raise ValueError(f"There are {len(chosen.threshold)} thresholds, but the model has {class_num} classes.")
        return chosen


NO_OVERRIDES = Overrides()
