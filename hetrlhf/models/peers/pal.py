"""PAL: the pluralistic alignment framework of Chen, Chen, Rege and Vinayak 2024."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hetrlhf.models.head import Head, with_population
from hetrlhf.models.representation import Representation

_GAIN = 20


class PAL(Head):
    """The paper's model B: a reward is the cosine between a response and the member's ideal point.

    An ideal point is a convex combination of prototypes, each a function of the prompt. Where the backbone
    reads the prompt with the response, the prototypes are constants.

    Args:
        prototypes: how many there are.
        size: of the space that responses and ideal points lie in, and of the hidden layer.
        scale: of the cosine; the inverse of the paper's temperature.
        patience: see `Head`. The held-out loss may rise for a while, and then fall further.
    """

    kind, learning_rate = "pal", 0.003

    def __init__(
        self,
        width: int,
        members: int,
        prototypes: int = 6,
        size: int = 64,
        scale: float = 2.0,
        patience: int = 1000,
    ) -> None:
        super().__init__()
        self.patience = patience
        layers = (nn.Dropout(0.2), nn.Linear(width, size), nn.GELU(), nn.Linear(size, size))
        self.response = nn.Sequential(nn.LayerNorm(width, elementwise_affine=False), *layers)
        self.prompt, self.scale = nn.Linear(width, prototypes * size), scale
        self.logits = nn.Parameter(0.01 * torch.randn(members, prototypes))

    def weights(self) -> Tensor:
        """The logits of the combination. They must learn faster than the networks, or those overfit first."""
        return with_population(_GAIN * self.logits)

    def forward(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        features, prompts = representation.features, representation.prompt
        responses = normalize(self.response(features), dim=-1)
        prototypes = self.prompt(0 * features if prompts is None else normalize(prompts, dim=-1))
        prototypes = prototypes.unflatten(1, (self.logits.shape[1], -1))
        # Through the prototypes' inner products, so that no ideal point is made for each item and member.
        along, gram = (prototypes * responses[:, None]).sum(-1)[item], (prototypes @ prototypes.mT)[item]
        mix = self.weights().softmax(-1)[member]
        squared_norm = ((gram * mix[..., None, :]).sum(-1) * mix).sum(-1)
        return self.scale * (along * mix).sum(-1) * squared_norm.clamp(min=1e-12).rsqrt()

    def penalty(self) -> Tensor:
        return self.logits.new_zeros(())
