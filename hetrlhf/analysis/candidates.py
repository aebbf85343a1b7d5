"""The models that `compare` fits: its own, and any that a user adds."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Feedback
from hetrlhf.models import peers
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.bayesian.baselines import independent, length_only
from hetrlhf.models.bayesian.fit import Training
from hetrlhf.models.descent import seeded
from hetrlhf.models.head import Head, HeadType
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.raters import Raters
from hetrlhf.models.representation import EXISTING, Representation
from hetrlhf.models.reward.soundness import require_sound
from hetrlhf.models.storable import class_of

MODELS = ("length", EXISTING, "pooled", "noise", "independent", "shared", "clustered", "shuffled")
Heads = str | Sequence[str | HeadType] | Mapping[str, str | HeadType]


def named_heads(also: Heads) -> dict[str, HeadType]:
    """A head that is given no name goes by its class's."""
    listed = also.split(",") if isinstance(also, str) else also
    found: dict[str, Any] = {}
    for name, head in listed.items() if isinstance(listed, Mapping) else ((None, head) for head in listed):
        if isinstance(head, str):
            kind = head.strip() if "." in head else head.strip().lower()
            if "." not in kind and kind not in map(str.lower, peers.__all__):
                raise InputError(f"--also takes lore, pal, vpl or MODULE.CLASS, not {head!r}")
            name, head = name or kind.rpartition(".")[2], class_of(kind)
        name = name or getattr(getattr(head, "func", head), "__name__", "")
        if isinstance(head, torch.nn.Module) or not callable(head):
            raise InputError(
                f"a further head is a class, or a function of width and members, not {type(head)}"
            )
        if name in found or name.partition("_")[0] in (*MODELS, "peers"):
            raise InputError(f"two models would be named {name!r}; pass a dictionary of names and heads")
        found[name] = head
    return found


@dataclass(frozen=True)
class Extras:
    """What a user adds to a comparison: further heads by name, and the likelihood of every head."""

    heads: Mapping[str, HeadType] = field(default_factory=dict)
    likelihood: Likelihood | None = None

    def made(self, head: HeadType, width: int, members: int) -> Any:
        made = head(width, members)
        return made.replaced(likelihood=copy.deepcopy(self.likelihood)) if self.likelihood else made

    def fitted(self, name: str, representation: Representation, feedback: Feedback, seed: int) -> Head:
        """One of `heads`, with a member for each annotator."""
        members = max(len(feedback.annotators), 1)
        with seeded(seed), torch.enable_grad():
            head = self.made(self.heads[name], representation.features.shape[1], members)
            head.raters = Raters.of(feedback) if feedback.rated else None
            records = representation, feedback.pairs(), torch.from_numpy(feedback.pairs().annotator)
            head = head.fit(*records).eval()
            head.calibrate(*records)
        require_sound(head, representation[:8], members)
        return head

    def bayesian(self, training: Training, model: str, steps: int, seed: int) -> BayesianHead:
        """`model` is one of MODELS, other than existing and clustered."""
        if model in ("length", "independent"):
            return (length_only if model == "length" else independent)(
                training, self.likelihood or Likelihood()
            )
        generator = torch.Generator().manual_seed(seed)

        def deal(person: torch.Tensor) -> torch.Tensor:
            if model == "shuffled":
                return person[torch.randperm(len(person), generator=generator)]
            return person * (model != "pooled")

        head = partial(BayesianHead, rank=0 if model in ("pooled", "noise") else None, steps=steps)
        members = 1 if model == "pooled" else training.annotators
        return self.made(head, len(training.feature_map.centre), members).sampled(training, deal, seed)


NO_EXTRAS = Extras()
