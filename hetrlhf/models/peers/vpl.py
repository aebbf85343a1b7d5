"""VPL: Poddar et al. 2024, "Personalizing RLHF with Variational Preference Learning"."""

import torch
from torch import Tensor, nn

from hetrlhf.convex import Ellipsoid
from hetrlhf.feedback.records import Feedback
from hetrlhf.models.head import Head, with_rows
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.representation import Representation
from hetrlhf.models.scorer import Prior


class VPL(Head):
    """An encoder reads a member's labels into a Gaussian latent, and a decoder scores a response under it."""

    kind, learning_rate = "vpl", 0.003

    def __init__(self, width: int, members: int, beta: float = 0.01, ridge: float = 120) -> None:
        """`beta` weighs the latent's KL divergence against a label, and `ridge` penalises the first layer."""
        super().__init__()
        self.beta, self.ridge, size, latent = beta, ridge, 64, 8
        self.text = nn.Sequential(nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width, size))
        self.pair = nn.Sequential(nn.Flatten(), nn.Linear(2 * size, size), nn.GELU())
        self.gaussian = nn.Sequential(nn.Linear(size, size), nn.GELU(), nn.Linear(size, 2 * latent))
        self.person, self.decoder = nn.Linear(latent, size), nn.Linear(size, 1)
        self.gaussians: Tensor = nn.Buffer(torch.zeros(members + 1, 2, latent))  # means and log variances

    def weights(self) -> Tensor:
        return self.gaussians[:, 0]

    def forward(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        hidden = self.text(representation.features)[item] + self.person(self.weights())[member]
        return self.decoder(nn.functional.gelu(hidden))[..., 0]

    def loss(self, representation: Representation, feedback: Feedback, member: Tensor) -> Tensor:
        """The negative ELBO. A member's latent sees a random share of their labels, as a newcomer's will."""
        pairs = Pairs.of(feedback, member.cpu(), self.count)
        seen = pairs[torch.rand(len(pairs)) < torch.rand(self.count + 1)[pairs.member]]
        mean, log_variance = self._encoded(representation, seen, self.count).unbind(1)
        latents = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        losses = Head.loss(self.replaced(weights=lambda: latents), representation, feedback, member)
        return losses + self.beta * divergence[member]

    def penalty(self) -> Tensor:
        return self.ridge * self.text.get_parameter("1.weight").square().sum() / 2

    def observe(self, representation: Representation, feedback: Feedback, member: Tensor) -> None:
        pairs = Pairs.of(feedback, member.cpu(), self.count)
        self.gaussians = self._encoded(representation, pairs, self.count).detach()

    def posterior(self, member: int) -> Ellipsoid:
        return Ellipsoid.from_matrix(self.gaussians[member, 0], (-self.gaussians[member, 1]).exp().diag(), 1)

    def add_members(self, representation: Representation, feedback: Feedback, prior: Prior) -> Head:
        added = self._encoded(representation, Pairs.of(feedback), len(feedback.annotators)).detach()
        return self.replaced(gaussians=with_rows(self.gaussians, added[:-1]))

    def _encoded(self, representation: Representation, pairs: Pairs, members: int) -> Tensor:
        """Like `gaussians`, from the mean code of each member's (chosen, rejected) pairs."""
        pairs = pairs[(pairs.member < members) & (pairs.win != 0.5)]
        items = pairs.items.where(pairs.win[:, None] > 0.5, pairs.items.flip(1))
        codes = self.pair(self.text(representation.features)[items])
        who = pairs.member.to(codes.device)
        labels = who.bincount(minlength=members + 1)[:, None]
        sums = codes.new_zeros(len(labels), codes.shape[1]).index_add(0, who, codes)
        return (self.gaussian(sums / (labels + 2)) * (labels > 0)).unflatten(1, (2, -1))
