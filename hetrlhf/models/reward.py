"""A trained reward model: a backbone, a head, and who the head's members are."""

import logging
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import trained_keys
from hetrlhf.feedback.io.cells import identifier
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import PADDING, Feedback
from hetrlhf.functional.aggregation import member_shares
from hetrlhf.functional.numerics import checked_alpha
from hetrlhf.models.aggregated import AggregatedReward
from hetrlhf.models.backbone import Backbone
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.evidence import Curvature, Evidence
from hetrlhf.models.head import POPULATION, Head, Representation
from hetrlhf.models.members import EVERYONE, find_member, require_exact_ids

logger = logging.getLogger(__name__)

MemberKind = Literal["population", "annotator", "cluster", "axis"]


class RewardModel(nn.Module):
    """What `hetrlhf.load` returns for a reward run.

    Args:
        member_kind: what the head's members are.
        members: their names, in the head's order.
        annotators: the member that scores for each annotator seen in training.
        clusters: each annotator's cluster, where the run has clusters.
    """

    mean_basis: Tensor
    """[k], the basis averaged over the responses of the training records."""
    curvature: Curvature | None = None
    """What confidence sets need, unless the head has a posterior of its own."""
    trained: np.ndarray | None = None
    """Hashes of the training records, if they were kept."""

    def __init__(
        self,
        backbone: Backbone,
        head: Head,
        member_kind: MemberKind,
        members: list[str],
        annotators: dict[str, int],
        clusters: dict[str, int] | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        self.member_kind, self.members = member_kind, members
        self.annotators, self.clusters = annotators, clusters
        self.register_buffer("mean_basis", torch.zeros(head.weights().shape[1]))

    @classmethod
    def pooled(cls, backbone: Backbone, head: Head, annotators: list[str]) -> Self:
        """One member, who scores for every annotator."""
        return cls(backbone, head, "population", [EVERYONE], dict.fromkeys(annotators, 0))

    @classmethod
    def personal(
        cls, backbone: Backbone, head: Head, annotators: list[str], clusters: dict[str, int] | None = None
    ) -> Self:
        """A member for each annotator."""
        places = {name: at for at, name in enumerate(annotators)}
        return cls(backbone, head, "annotator", annotators, places, clusters)

    @classmethod
    def clustered(cls, backbone: Backbone, head: Head, clusters: dict[str, int]) -> Self:
        """A member for each of the head's clusters; `clusters` gives each annotator's."""
        members = [str(cluster) for cluster in range(len(head.weights()) - 1)]
        return cls(backbone, head, "cluster", members, clusters, clusters)

    def member_lookup(self, feedback: Feedback) -> Tensor:
        """The member for each of `feedback.annotators`, then for ANONYMOUS: [annotators + 1].

        Anyone who was not in training gets POPULATION.
        """
        return torch.tensor(
            [*(self.annotators.get(name, POPULATION) for name in feedback.annotators), POPULATION]
        )

    def member_of(self, feedback: Feedback) -> Tensor:
        """Each record's member: [records]."""
        return self.member_lookup(feedback)[feedback.annotator]

    def member_index(self, name: str | None) -> int:
        """The member of this name, or the one that scores for this annotator; None in a one-member run."""
        return find_member(name, self.members, self.annotators)

    def member_weights(self) -> Tensor:
        """Each member's share of an aggregate: its share of the annotators; equal for axes. [members]."""
        counts = torch.ones(len(self.members))
        if self.member_kind in ("annotator", "cluster"):
            served = torch.tensor(list(self.annotators.values()), dtype=torch.long)
            counts = served.bincount(minlength=len(self.members))
        if self.member_kind == "annotator":
            counts = counts.clamp(min=1)  # an adapted pooled run's first member may have no named annotator
        return counts / counts.sum()

    @property
    def summarised(self) -> bool:
        """Whether `summarise` has given the members their anchors."""
        return self.trained is not None or bool(self.mean_basis.any())

    def anchors(self) -> Tensor:
        """Each member's mean reward over the training responses: [members]."""
        return self.head.weights()[:POPULATION] @ self.mean_basis

    def anchored_basis(self, representation: Representation) -> Tensor:
        """The basis in which each member's mean training reward is zero: [items, k]."""
        return self.head.basis(representation) - self.mean_basis

    def aggregated(
        self, alpha: float, weights: Tensor | None = None, anchored: bool = True
    ) -> AggregatedReward:
        """One reward for all members: their minimum at alpha = -inf, mean at 0 and maximum at inf.

        `weights` [members] replaces `member_weights`. Unless `anchored`, each member's arbitrary offset
        decides how much it counts; only rated axes have offsets that mean something.
        """
        if anchored and len(self.members) > 1 and not self.summarised:
            raise InputError(
                "this model has no anchors, without which its members' rewards cannot be aggregated; call "
                "its `summarise` on the training records before saving it"
            )
        shares = member_shares(self.member_weights() if weights is None else weights, self.anchors())
        return AggregatedReward(self, checked_alpha(alpha), shares, anchored)

    def unseen_rows(self, feedback: Feedback) -> int:
        """How many input rows name an annotator who was not in training, or none where that matters."""
        personal = self.member_kind in ("annotator", "cluster")
        unseen = np.array([*(name not in self.annotators for name in feedback.annotators), personal])
        rows = feedback.rows[unseen[feedback.annotator]]
        return len(np.unique(rows[rows != PADDING]))

    @torch.no_grad()
    def summarise(self, representation: Representation, training: Feedback) -> None:
        """Keep what later commands need to know about the training records, and none of their text."""
        uses = torch.from_numpy(training.items[training.items != PADDING]).bincount(
            minlength=len(representation)
        )
        # In float64, so that a constant column's mean is exact and anchoring cancels an offset of any size.
        parts = zip(uses.split(4096), self.head.basis(representation).split(4096), strict=True)
        self.mean_basis.copy_(sum(count.double() @ basis.double() for count, basis in parts) / uses.sum())
        self.trained = trained_keys(training)
        # A likelihood of the user's own has no curvature that is known here.
        understood = training.kind != "ratings" or self.member_kind == "axis"
        wanted = understood and not isinstance(self.head, BayesianHead)
        self.curvature = self._curvature(representation, training) if wanted else None

    @torch.no_grad()
    def summarise_added(self, representation: Representation, records: Feedback) -> None:
        """Extend the summary to members appended since, from their records. The others keep theirs."""
        if self.curvature is not None:
            self.curvature = self.curvature.joined(self._curvature(representation, records))

    @torch.no_grad()
    def score(self, prompt: Any, responses: Sequence[str], annotator: str | None = None) -> Tensor:
        """One annotator's rewards for a prompt's responses, or the population's: [responses].

        `prompt` is text or a list of chat messages.
        """
        member = POPULATION
        if annotator is not None:
            require_exact_ids([name := identifier(annotator) or ""], self.annotators)
            member = self.annotators.get(name, POPULATION)
            if name not in self.annotators and len(self.members) > 1:
                logger.warning(f"{name!r} was not in training, and gets the population's reward.")
        representation, items = self.represent(prompt, responses)
        return self.head(representation, items, torch.tensor(member))

    @torch.no_grad()
    def score_members(self, prompt: Any, responses: Sequence[str]) -> Tensor:
        """Every member's rewards, in the order of `members`: [responses, members]."""
        representation, items = self.represent(prompt, responses)
        return self.head.all_members(representation)[items]

    def represent(self, prompt: Any, responses: Sequence[str]) -> tuple[Representation, Tensor]:
        """The distinct responses' representation, and each response's place in it [responses]."""
        if isinstance(responses, str):
            raise TypeError("responses is a list of texts; pass [response] for one")
        feedback = read_feedback([{"prompt": prompt, "response": response} for response in responses])
        return self.backbone.represent(feedback), torch.from_numpy(feedback.items[:, 0])

    def _curvature(self, representation: Representation, records: Feedback) -> Curvature:
        return Curvature.of(Evidence(self, representation, records), self.head.weights()[:POPULATION])
