"""How often a model is right, and how often it answers as it does in float32."""

from dataclasses import dataclass

import numpy as np

from ..model.arrays import Array
from ..model.processing import Postprocessing


def average_precision(scores: Array, truth: Array) -> float:
    """Of one class: the mean of the precision at each true picture, as PaddleClas's MultiLabelMAP integrates it."""
    hits = truth[np.argsort(-scores, kind="stable")]
    return float(np.mean(np.cumsum(hits)[hits] / (np.flatnonzero(hits) + 1)))


@dataclass(frozen=True)
class Judge:
    """Works on answers, which are as much of a picture's scores as the measures need."""

    postprocessing: Postprocessing

    @property
    def multi_label(self) -> bool:
        return self.postprocessing.activation == "sigmoid"

    def answers(self, scores: Array) -> Array:
        """The five best classes, best first; for a multi-label model, all the scores."""
        return scores if self.multi_label else np.argsort(-scores, axis=-1, kind="stable")[..., :5].copy()

    def accuracy(self, answers: Array, truth: Array) -> dict[str, float]:
        if not self.multi_label:
            hits = answers == truth[:, None]
            return {"top1": float(hits[:, 0].mean()), "top5": float(hits.any(1).mean())}
        if not truth.any():
            raise ValueError("No picture has any class, so there is no precision to average.")
        each = [average_precision(answers[:, index], truth[:, index]) for index in np.flatnonzero(truth.any(0))]
        return {"mAP": float(np.mean(each))}

    def agreement(self, answers: Array, baseline: Array) -> float:
        """The share of pictures with the same best class; for a multi-label model, with the same set of classes."""
        if not self.multi_label:
            return float(np.mean(answers[:, 0] == baseline[:, 0]))
        threshold = np.array(self.postprocessing.threshold or 0.5)
        return float(np.mean(((answers >= threshold) == (baseline >= threshold)).all(1)))
