"""A config's PostProcess section as a Postprocessing and labels. Defaults are those of PaddleClas's classes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...model.processing import Postprocessing
from ...notice import notify
from ..imagenet import imagenet_labels
from ..labels import Names, if_they_fit, read_labels, to_names
from .config_files import TRAINING, at, origin_of

_ACTIVATIONS: dict[str, Any] = {
    "Topk": "softmax",
    "ThreshOutput": "softmax",
    "MultiLabelThreshOutput": "sigmoid",
    "ScoreOutput": "none",
}
_IMAGENET_LIST = "ppcls/utils/imagenet1k_label_list.txt"


@dataclass(frozen=True)
class Postprocessor:
    name: str  # of its class; empty if the config has none
    options: Mapping[str, Any]
    config_path: Path | None

    @classmethod
    def of(cls, document: Mapping[str, Any], path: Path | None) -> "Postprocessor":
        """An inference.yml lists classes with their options. A training config has one, with its name among them."""
        listed, options = document.get("PostProcess"), at(document, "Infer", "PostProcess")
        if not (listed or options):
            return cls("", {}, path)
        if isinstance(listed, Mapping) and listed:
            name = listed.get("main_indicator") or next(iter(listed))
            options = listed.get(str(name)) or {}
        else:
            name = at(options, "name")
        if not isinstance(name, str) or not isinstance(options, Mapping):
            raise ValueError(
                f"The PostProcess in {origin_of(path)} needs a name and options, but is {listed or options}."
            )
        return cls(options.get("func", "Topk") if name == "DistillationPostProcess" else name, options, path)

    def postprocessing(self, class_num: int, multilabel: bool) -> Postprocessing:
        origin = origin_of(self.config_path)
        name = f"ThreshOutput for {class_num} classes" if self.name == "ThreshOutput" and class_num > 2 else self.name
        if name not in _ACTIVATIONS:
            raise ValueError(
                f"The PostProcess {name} in {origin} is not implemented. These are: {', '.join(_ACTIVATIONS)}. "
                "For the scores that it would be given, pass postprocessing."
            )
        try:
            topk = self.options.get("topk", 1) if name == "Topk" else None
            return Postprocessing("sigmoid" if multilabel else _ACTIVATIONS[name], self._threshold(class_num), topk)
        except (ValueError, TypeError) as error:
            raise ValueError(f"The PostProcess in {origin} is wrong: {error}") from error

    def _threshold(self, class_num: int) -> Any:
        if self.name == "ThreshOutput":  # the second of two classes if it reaches the threshold, or else the first
            second = float(self.options.get("threshold", 0))
            return 1 - second, second
        threshold = self.options.get("threshold", 0.5) if self.name == "MultiLabelThreshOutput" else None
        if not isinstance(threshold, Mapping):
            return threshold
        by_class = {str(key): value for key, value in threshold.items()}  # PaddleX's form
        return [by_class.get(str(index), by_class.get("default")) for index in range(class_num)]

    def labels(self, class_num: int) -> tuple[str, ...]:
        options, origin = self.options, origin_of(self.config_path)
        names: Names | None = None
        if self.name == "ThreshOutput" and class_num == 2:
            names = (str(options.get("label_0", 0)), str(options.get("label_1", 1)))
        elif options.get("label_list"):
            names = to_names(options["label_list"], f"label_list in {origin}")
        elif options.get("class_id_map_file"):
            names = self._label_file(str(options["class_id_map_file"]))
        return () if names is None else if_they_fit(names, class_num, origin)

    def _label_file(self, name: str) -> Names | None:
        """The path is from where PaddleClas ran, which is here or above the config. PaddleX keeps a copy."""
        config = self.config_path
        folders = [Path(), *(config.absolute().parents if config else ())]
        copies = [config.with_name("label_dict.txt")] if config and config.name == TRAINING else []
        if found := next(filter(os.path.isfile, copies + [folder / name for folder in folders]), None):
            return read_labels(found, self.options.get("delimiter"))
        if name.endswith(_IMAGENET_LIST):
            return imagenet_labels()
        notify(f"{origin_of(config)} names the label file {name}, which is not here. Pass it as labels.")
        return None
