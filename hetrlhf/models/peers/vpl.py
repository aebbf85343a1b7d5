"""VPL: Poddar et al. 2024, "Personalizing RLHF with Variational Preference Learning"."""

from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from hetrlhf.convex import Ellipsoid
from hetrlhf.feedback.ratings import compared
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.head import Head, with_rows
from hetrlhf.models.representation import Representation
from hetrlhf.models.scorer import Prior


class VPL(Head):
    """An encoder reads a member's labels into a Gaussian latent, and a decoder scores a response under it.

    `beta` weighs the latent's KL divergence against each label, and `ridge` penalises the first layer.
    """

    kind, learning_rate = "vpl", 0.003
    gaussians: Tensor  # [members + 1, 2, latent]: means and log variances

    def __init__(
        self, width: int, members: int, latent: int = 8, beta: float = 0.01, ridge: float = 120
    ) -> None:
        super().__init__()
        self.beta, self.ridge, size = beta, ridge, 64
        self.text = nn.Sequential(nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width, size))
        self.pair = nn.Sequential(nn.Flatten(), nn.Linear(2 * size, size), nn.GELU())
        self.gaussian = nn.Sequential(nn.Linear(size, size), nn.GELU(), nn.Linear(size, 2 * latent))
        self.person, self.decoder = nn.Linear(latent, size), nn.Linear(size, 1)
        self.register_buffer("gaussians", torch.zeros(members + 1, 2, latent))

    def weights(self) -> Tensor:
        return self.gaussians[:, 0]

    def forward(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        hidden = self.text(representation.features)[item] + self.person(self.weights())[member]
        return self.decoder(nn.functional.gelu(hidden))[..., 0]

    def loss(self, representation: Representation, feedback: Feedback, member: Tensor) -> Tensor:
        """The negative ELBO. A member's latent sees a random share of their labels, as a newcomer's will."""
        seen = (torch.rand(len(member)) < torch.rand(self.count + 1)[member.cpu()]).numpy()
        mean, log_variance = self._encoded(representation, feedback.select(seen), member[seen]).unbind(1)
        latents = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        losses = Head.loss(self.replaced(weights=lambda: latents), representation, feedback, member)
        return losses + self.beta * divergence[member]

    def penalty(self) -> Tensor:
        return self.ridge * self.text.get_parameter("1.weight").square().sum() / 2

    def observe(self, representation: Representation, feedback: Feedback, member: Tensor) -> None:
        self.gaussians = self._encoded(representation, feedback, member).detach()

    def prior(self) -> Prior:
        return self.gaussians[-1, 0], torch.eye(self.gaussians.shape[2])

    def posterior(self, member: int) -> Ellipsoid:
        return Ellipsoid.from_matrix(self.gaussians[member, 0], (-self.gaussians[member, 1]).exp().diag(), 1)

    def add_members(self, representation: Representation, feedback: Feedback, prior: Prior) -> Self:
        new = self.replaced(gaussians=self.gaussians[[-1] * (len(feedback.annotators) + 1)])
        new.observe(representation, feedback, torch.from_numpy(feedback.annotator))
        return self.replaced(gaussians=with_rows(self.gaussians, new.gaussians[:-1]))

    def _encoded(self, representation: Representation, feedback: Feedback, member: Tensor) -> Tensor:
        """Like `gaussians`, from the mean code of each member's (chosen, rejected) pairs."""
        pairs = compared(replace(feedback, annotator=member.cpu().numpy()))
        pairs = pairs.select((pairs.annotator >= 0) & (pairs.values[:, 0] != 0.5))
        items = np.where(pairs.values > 0.5, pairs.items, pairs.items[:, ::-1])
        codes, who = self.pair(self.text(representation.features)[items]), member.new_tensor(pairs.annotator)
        labels = who.bincount(minlength=self.count + 1)[:, None]
        sums = codes.new_zeros(len(labels), codes.shape[1]).index_add(0, who, codes)
        return (self.gaussian(sums / (labels + 2)) * (labels > 0)).unflatten(1, (2, -1))
