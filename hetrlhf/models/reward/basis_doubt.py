"""How a learned basis may be wrong about some candidates, as further features whose weights are near zero."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from hetrlhf.convex.confidence import ConfidenceSet
from hetrlhf.convex.ellipsoid import Ellipsoid

_DIRECTIONS = 32
_SCALE = 100.0  # of the features, so that their weights take up no room under a bound on the head


class BasisDoubt:
    """
    Args:
        errors: `Head.basis_errors` of the candidates, [draws, prompts, candidates, k].
    """

    def __init__(self, errors: Tensor) -> None:
        # What all of a prompt's candidates share is no part of a gain.
        self._errors = (errors - errors.mean(2, keepdim=True)).double().flatten(1, 2) / len(errors) ** 0.5
        by_candidate = self._errors.transpose(0, 1).flatten(1)
        self._directions = torch.linalg.svd(by_candidate, full_matrices=False).U[:, :_DIRECTIONS]
        self.features = _SCALE * self._directions.unflatten(0, errors.shape[1:3])
        """[prompts, candidates, directions]."""

    def extended(self, confidence: ConfidenceSet) -> ConfidenceSet:
        """The same set over a member's weights, followed by those of `features`."""
        draws = self._errors @ confidence.centre @ self._directions
        covariance, added = draws.T @ draws, draws.shape[1]
        covariance += (1e-4 * covariance.trace() + 1e-6) * torch.eye(added)
        precision, centre = _SCALE**2 * covariance.inverse(), pad(confidence.centre, (0, added))
        if isinstance(confidence, Ellipsoid):
            matrix = torch.block_diag(confidence.matrix(), precision)
            return Ellipsoid.from_matrix(centre, matrix, confidence.radius, confidence.bound)
        labels, count = confidence.loss, len(confidence.loss.features)
        joined = replace(
            labels,
            features=torch.block_diag(labels.features[:, 0], torch.linalg.cholesky(precision).T)[:, None],
            loss=lambda scores: torch.cat([labels.loss(scores[:count]), scores[count:, 0].square() / 2]),
        )
        return replace(confidence, loss=joined, centre=centre)
