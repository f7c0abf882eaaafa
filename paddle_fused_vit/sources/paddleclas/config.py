"""What a config states: architecture, preprocessing, postprocessing and labels.

A training config has the sections Arch, Infer and DataLoader. An inference.yml has PreProcess and PostProcess.
A bare name or Arch section stands for the config that PaddleClas ships under that name.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from ...files import user_path
from ...model import families
from ...model.processing import Postprocessing, Preprocessing, Processing
from ...model.spec import ViT
from ..outputs import as_classifier, as_features
from ..overrides import Overrides
from . import architecture, config_files
from .architecture import Architecture
from .config_files import at, origin_of
from .postprocessor import Postprocessor
from .transforms import read_transforms

# A PaddleClas model name, a config's Arch section, or the path of a config.
Arch: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None


def names_in_path(text: str) -> list[str]:
    return [name for name in families.ZOO if re.search(rf"(?<![A-Za-z]){name}(?!\d)", text)]


@dataclass(frozen=True)
class Config:
    section: Mapping[str, Any] | None  # Arch
    document: Mapping[str, Any] = field(default_factory=dict)  # the whole config; empty for a bare name or section
    path: Path | None = None

    @classmethod
    def of_name(cls, name: str) -> "Config":
        return cls({"name": families.find(name)})

    @classmethod
    def from_arch(cls, arch: Arch) -> "Config | None":
        if arch is None:
            return None
        if isinstance(arch, Mapping):
            return cls._of_document(arch, None) or cls(architecture.checked(arch))
        if not isinstance(arch, str | os.PathLike):
            raise TypeError(f"arch is a name, an Arch section or the path of a config, but got {type(arch).__name__}.")
        if isinstance(arch, str) and re.fullmatch(r"\w+", arch):
            return cls.of_name(arch)
        path = user_path(arch)
        document = config_files.load(path)
        if config := cls._of_document(document, path):
            return config
        if (name := at(document, "Global", "model")) in tuple(families.ZOO):  # what PaddleX's main.py takes
            return cls.of_name(name)
        raise ValueError(
            f"{path} has no Arch or PreProcess section. Pass the config that PaddleClas trained with, "
            "or the config.yaml or inference.yml in PaddleX's output."
        )

    @classmethod
    def _of_document(cls, document: Any, path: Path | None) -> "Config | None":
        if section := at(document, "Arch"):
            return cls(architecture.checked(section, f"Arch in {origin_of(path)}"), document, path)
        if before := at(document, "RecPreProcess"):  # PP-ShiTu's deployment
            after = document.get("RecPostProcess") or {"NormalizeFeatures": None}
            return cls(None, {"PreProcess": before, "PostProcess": after}, path)
        if not at(document, "PreProcess"):
            return None
        name = at(document, "Global", "model_name")
        return cls({"name": name} if name in tuple(families.ZOO) else None, document, path)

    @classmethod
    def _found(cls, paths: Iterable[Path]) -> Iterator["Config"]:
        """Any program may have a config.yaml, so one without PaddleClas's sections is not read."""
        marked = (path for path in paths if re.search(rb"Arch|PreProcess", path.read_bytes().replace(b"\0", b"")))
        return filter(None, (cls._of_document(config_files.load(path), path) for path in marked))

    def _is_for(self, named: set[str]) -> bool:
        """Whether it may be for a ViT with these names. An inference.yml need not name its model."""
        own = architecture.names_in(self.section or {"name": at(self.document, "Global", "model_name")})
        return not own or (named <= own and bool(own & families.ZOO.keys()))

    @classmethod
    def for_checkpoint(cls, path: Path, given: "Config | None") -> "Config | None":
        """A config that was given; or else one that lies with the file, unless it is for a model of another name."""
        if given and given.document:
            return given
        named = architecture.names_in(given.section) if given else set(names_in_path(path.stem))
        found = (config for config in cls._found(config_files.beside_checkpoint(path)) if config._is_for(named))
        return next((config._with_section_of(given) for config in found), given)

    @classmethod
    def for_graph(cls, path: Path, given: "Config | None") -> "Config | None":
        """An inference.yml is part of its export, whatever model it names."""
        if given and given.document:
            return given
        named = architecture.names_in(given and given.section)
        beside = cls._found(config_files.beside_graph(path))
        if not (found := [config for config in beside if config.is_for_inference or config._is_for(named)]):
            return given
        # An export leaves DecodeImage out of inference.yml, and with it the order of the channels.
        stated = [transform for config in found for transform in config._transforms or ()]
        decode = [transform for transform in stated if at(transform, "DecodeImage")][:1]
        if decode and decode[0] not in (own := found[0]._transforms or []) and found[0].is_for_inference:
            return replace(found[0], document={**found[0].document, "PreProcess": {"transform_ops": decode + own}})
        return found[0]

    def _with_section_of(self, given: "Config | None") -> "Config":
        if given is None or given.section is None:
            return self
        if self.section is None or self.section["name"] == given.section["name"]:
            return replace(self, section={**(self.section or {}), **given.section})
        return self if len(given.section) == 1 else replace(self, section=given.section)

    @property
    def origin(self) -> str:
        return origin_of(self.path)

    @property
    def is_for_inference(self) -> bool:
        return "PreProcess" in self.document

    def architecture(self, prefix: str | None) -> Architecture:
        if self.section is None:
            raise ValueError(f"{self.origin} names no plain ViT of PaddleClas. Pass the training config as arch.")
        return architecture.choose(self.section, prefix, self._postprocessor.options.get("model_name"))

    @property
    def _transforms(self) -> list[Any] | None:
        places = [
            ("PreProcess", "transform_ops"),
            ("Infer", "transforms"),
            ("DataLoader", "Eval", "dataset", "transform_ops"),
            ("DataLoader", "Eval", "Query", "dataset", "transform_ops"),
        ]
        return next(filter(None, (at(self.document, *place) for place in places)), None)

    @property
    def _postprocessor(self) -> Postprocessor:
        return Postprocessor.of(self.document, self.path)

    @property
    def _multilabel(self) -> bool:
        metrics = at(self.document, "Metric", "Eval") or [{}]
        stated = at(self.document, "Global", "use_multilabel") or at(self.section, "use_multilabel")
        return bool(stated) or "ATTRMetric" in str(metrics)

    @property
    def gives_features(self) -> bool:
        """Whether the model's answer is a vector, whatever head it was trained with."""
        name = self._postprocessor.name
        retrieval = not name and at(self.document, "Global", "eval_mode") == "retrieval"
        return retrieval or name == "NormalizeFeatures" or self.output_key in ("features", "neck", "backbone")

    @property
    def gives_scores(self) -> bool:
        """Whether it says that the model's answer is scores."""
        return not self.gives_features and (bool(self._postprocessor.name) or self._multilabel)

    @property
    def has_ml_decoder(self) -> bool:
        return bool(at(self.section, "use_ml_decoder"))

    @property
    def output_key(self) -> str | None:
        return at(self.section, "infer_output_key") or self._postprocessor.options.get("key")

    def preprocessing(self, overrides: Overrides) -> Preprocessing | None:
        """What its own transforms state."""
        transforms = self._transforms
        return overrides.own_preprocessing(lambda: read_transforms(transforms), self.origin) if transforms else None

    def preprocessing_for(
        self, size: tuple[int, int], overrides: Overrides, prefix: str | None = None
    ) -> Preprocessing | None:
        """Its own; or for a bare name or section, the stock one at the model's size."""
        if self.document:
            return self.preprocessing(overrides)
        chosen = self.architecture(prefix)
        return None if chosen.rec_model else families.preprocessing_of(chosen.name, size)

    def describe(self, vit: ViT, overrides: Overrides, prefix: str | None = None) -> ViT:
        """The model with this config's preprocessing, postprocessing and labels."""
        if self.gives_features:
            vit = as_features(vit)
        elif self._postprocessor.name == "ScoreOutput":
            vit = as_classifier(vit)
        spec = vit.spec
        try:
            after = self._postprocessing(spec.logits) or spec.postprocessing
        except ValueError:
            if not (overrides.states_activation or overrides.tensors_only):
                raise
            after = Postprocessing("none")
        labels: tuple[str, ...] = ()
        try:
            if spec.logits and overrides.labels is None:
                labels = self._postprocessor.labels(spec.logits)
        except ValueError:
            if not overrides.tensors_only:
                raise
        processing = Processing(self.preprocessing_for(spec.img_size, overrides, prefix), after, labels or spec.labels)
        return vit._replace(spec=spec.with_processing(processing))

    def _postprocessing(self, class_num: int) -> Postprocessing | None:
        name = self._postprocessor.name
        if self.gives_features:
            retrieval = name == "NormalizeFeatures" or at(self.document, "Global", "eval_mode") == "retrieval"
            return Postprocessing(normalize=retrieval and at(self.document, "Global", "feature_normalize") is not False)
        if name:
            return self._postprocessor.postprocessing(class_num, self._multilabel)
        if self._multilabel:
            return Postprocessing("sigmoid")
        return Postprocessing("none") if at(self.section, "infer_add_softmax") is False else None
