"""PAL: the pluralistic alignment framework of Chen, Chen, Rege and Vinayak 2024."""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize

from hetrlhf.models.head import Head, with_population
from hetrlhf.models.representation import Representation


class PAL(Head):
    """The paper's model B: a reward is the cosine between a response and the member's ideal point.

    An ideal point is a convex combination of prototypes, each a function of the prompt. Where the backbone
    reads the prompt with the response, the prototypes are constants.

    Args:
        prototypes: how many there are.
        size: of the space that responses and ideal points lie in, and of the hidden layer.
        dropout: of the features.
    """

    kind = "pal"

    def __init__(
        self,
        width: int,
        members: int,
        prototypes: int = 4,
        size: int = 64,
        dropout: float = 0.0,
        learning_rate: float = 0.01,
    ) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        layers = (nn.Dropout(dropout), nn.Linear(width, size), nn.GELU(), nn.Linear(size, size))
        self.response, self.prompt = nn.Sequential(*layers), nn.Linear(width, prototypes * size)
        self.logits = nn.Parameter(0.1 * torch.randn(members, prototypes))
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def weights(self) -> Tensor:
        """The logits of the combination."""
        return with_population(self.logits)

    def forward(self, representation: Representation, item: Tensor, member: Tensor) -> Tensor:
        features = representation.features
        responses = normalize(self.response(layer_norm(features, features.shape[1:])), dim=-1)
        prompts = 0 * features if representation.prompt is None else normalize(representation.prompt, dim=-1)
        prototypes = self.prompt(prompts).unflatten(1, (self.logits.shape[1], -1))
        # Through the prototypes' inner products, so that no ideal point is made for each item and member.
        along, gram = (prototypes @ responses[..., None])[item, :, 0], (prototypes @ prototypes.mT)[item]
        mix = self.weights().softmax(-1)[member]
        squared_norm = ((gram * mix[..., None, :]).sum(-1) * mix).sum(-1)
        return self.log_scale.exp() * (along * mix).sum(-1) * squared_norm.clamp(min=1e-12).rsqrt()

    def penalty(self) -> Tensor:
        return self.log_scale.new_zeros(())
