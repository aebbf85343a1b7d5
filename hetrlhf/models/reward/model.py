"""A trained reward model: a backbone, a head, and who the head's members are."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import trained_keys
from hetrlhf.feedback.io.cells import identifier
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import ANONYMOUS, PADDING, UNSPLIT, Feedback, Prompt
from hetrlhf.functional.aggregation import member_shares
from hetrlhf.models.backbone import Backbone
from hetrlhf.models.head import POPULATION, Head
from hetrlhf.models.members import EVERYONE, find_member, require_exact_ids
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward.doubt import judged_texts
from hetrlhf.models.reward.history import History
from hetrlhf.models.reward.objective import Objective, Rule, as_rule
from hetrlhf.models.reward.soundness import require_sound
from hetrlhf.runtime.cache import fingerprint

logger = logging.getLogger(__name__)

MemberKind = Literal["population", "annotator", "cluster", "axis"]
Features = Mapping[str, Sequence[Any]]
"""By name, a number or a vector for each response."""


class RewardModel(nn.Module):
    """What `hetrlhf.load` returns for a reward run.

    Args:
        member_kind: what the head's members are.
        members: their names, in the head's order.
        annotators: the member that scores for each annotator seen in training.
        clusters: each annotator's cluster, where the run has clusters.
    """

    trained: np.ndarray | None = None
    """Hashes of the training records, if they were kept."""
    history = History()
    origin: str | None = None
    """The `identity` of the model that this one was adapted from."""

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
        members = [str(cluster) for cluster in range(head.count)]
        return cls(backbone, head, "cluster", members, clusters, clusters)

    @property
    def features(self) -> dict[str, int]:
        """The size of each feature that it reads from a table."""
        columns = getattr(self.backbone, "columns", None)  # anything that can `represent` may stand in
        return columns.sizes if columns else {}

    @property
    def answered(self) -> np.ndarray:
        """Hashes of all the records that it is known to have learned from."""
        return self.history.keys if self.trained is None else self.trained

    @property
    def rated(self) -> dict[str, Any] | None:
        """The `axis` whose ratings it predicts for each annotator, its `low` and `high`, and any `others`."""
        if self.head.raters is None:
            return None
        main, *others = (own.settings() for own in self.head.raters.axes)
        return main | ({"others": others} if others else {})

    @property
    def attributes(self) -> list[str]:
        """Those of a newcomer that say where they start."""
        return list(getattr(getattr(self.head, "lookalikes", None), "groups", ()))

    @property
    def axes(self) -> list[str]:
        """The names of the head's `expected_ratings`; none, unless it learned from ratings."""
        if self.head.raters:
            return [own.axis for own in self.head.raters.axes]
        return self.members if self.member_kind == "axis" else []

    def with_head(self, head: Head) -> Self:
        """The same members, on another head."""
        return type(self)(self.backbone, head, self.member_kind, self.members, self.annotators, self.clusters)

    def identity(self) -> str:
        """A digest of the model as it was trained. Adding and removing people leaves it as it is."""
        if self.origin:
            return self.origin
        weights = self.backbone.parameters() if isinstance(self.backbone, nn.Module) else ()
        # Rounded, so that the precision in use does not matter. Fine-tuning changes these too.
        vectors = [weight.bfloat16() for weight in weights if weight.ndim == 1]
        tensors = [*(own for _, own in sorted(self.head.state_dict().items())), *vectors]
        return xxhash.xxh3_128_hexdigest(b"".join(map(fingerprint, tensors)))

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

    def anchors(self) -> Tensor:
        """Each member's mean reward over the training responses: [members]."""
        return self.head.anchors()

    def objective(
        self, member: int | None, alpha: float | Rule = 0, pessimism: float | None = None
    ) -> Objective:
        """What a policy follows: one member's reward or, for None, all members' under `alpha` or a rule.

        Each reward is its lower limit, which falls with a text's distance from those judged. A `pessimism`
        level also takes the worst weights in each member's confidence set, and 0 takes rewards as they are.
        """
        members = slice(len(self.members)) if member is None else slice(member, member + 1)
        shares = self.member_weights() if member is None else torch.ones(1)
        rule = as_rule(alpha, self.head.scales if member is None else None)
        return Objective(self.head, self.represent, members, shares, rule, pessimism)

    def aggregated(
        self,
        alpha: float | Rule,
        weights: Tensor | None = None,
        anchored: bool = True,
        pessimism: float | None = None,
    ) -> Objective:
        """One reward for all members: their minimum at alpha = -inf, mean at 0, maximum at inf, or a rule's.

        `weights` [members] replaces `member_weights`. Unless `anchored`, each member's arbitrary offset
        decides how much it counts; only axes rated on one scale have offsets that mean something.
        `pessimism` is as in `objective`.
        """
        if anchored and len(self.members) > 1 and self.head.mean_basis is None and self.head.sample is None:
            raise InputError(
                "this model has no anchors, without which its members' rewards cannot be aggregated; call "
                "its `summarise` on the training records before saving it"
            )
        shares = member_shares(self.member_weights() if weights is None else weights, self.anchors())
        rule = as_rule(alpha, self.head.scales if anchored else None)
        everyone = self.objective(None, pessimism=pessimism)
        return replace(everyone, rule=rule, weights=shares.float(), anchored=anchored)

    def unseen_rows(self, feedback: Feedback) -> int:
        """How many input rows name an annotator who was not in training, or none where that matters."""
        personal = self.member_kind in ("annotator", "cluster")
        unseen = np.array([*(name not in self.annotators for name in feedback.annotators), personal])
        rows = feedback.rows[unseen[feedback.annotator]]
        return len(np.unique(rows[rows != PADDING]))

    @torch.no_grad()
    def summarise(self, representation: Representation, training: Feedback) -> None:
        """Keep what later commands need to know about the training records, and none of their text."""
        require_sound(self.head, representation[:8], len(self.members))
        self.head.summarise(representation, training, self.member_of(training))
        self.head.judged = judged_texts(self.head, representation, training)
        self.trained = trained_keys(training)

    @torch.no_grad()
    def score(
        self,
        prompt: Any,
        responses: Sequence[str],
        annotator: str | None = None,
        features: Features | None = None,
    ) -> Tensor:
        """One annotator's rewards for a prompt's responses, or the population's: [responses].

        `prompt` is text or a list of chat messages. `features` has each response's, if the run reads any.
        """
        member = POPULATION
        if annotator is not None:
            require_exact_ids([name := identifier(annotator) or ""], self.annotators)
            member = self.annotators.get(name, POPULATION)
            if name not in self.annotators and len(self.members) > 1:
                logger.warning(f"{name!r} was not in training, and gets the population's reward.")
        representation, items = self.represent(prompt, responses, features)
        return self.head(representation, items, torch.tensor(member))

    @torch.no_grad()
    def score_members(
        self, prompt: Any, responses: Sequence[str], features: Features | None = None
    ) -> Tensor:
        """Every member's rewards, in the order of `members`: [responses, members]."""
        representation, items = self.represent(prompt, responses, features)
        return self.head.all_members(representation)[items]

    def represent(
        self, prompt: Any, responses: Sequence[str], features: Features | None = None
    ) -> tuple[Representation, Tensor]:
        """The distinct responses' representation, and each response's place in it [responses]."""
        if isinstance(responses, str):
            raise TypeError("responses is a list of texts; pass [response] for one")
        wanted, given = self.features, features or {}
        if given.keys() != wanted.keys() or any(len(own) != len(responses) for own in given.values()):
            raise InputError(f"this run reads the features {list(wanted)}, with a value for each response")
        values = {name: [np.asarray(each).tolist() for each in own] for name, own in given.items()}
        rows = [
            {"prompt": prompt, "response": response} | {name: own[at] for name, own in values.items()}
            for at, response in enumerate(responses)
        ]
        feedback = read_feedback(rows, features=wanted)
        return self.backbone.represent(feedback), torch.from_numpy(feedback.items[:, 0])

    def represent_samples(self, prompts: Sequence[Prompt], texts: list[str]) -> Representation:
        """A row for each of a policy's `texts`, equally many for each prompt. Tokenizers may differ."""
        items = np.arange(len(texts))[:, None]
        distinct = {own: at for at, own in enumerate(dict.fromkeys(prompts))}
        prompt = np.array([distinct[own] for own in prompts]).repeat(len(texts) // len(prompts))
        nobody = np.full(len(texts), ANONYMOUS)
        records = (prompt, nobody, items, items[:, :0], np.full(len(texts), UNSPLIT), items)
        feedback = Feedback("demonstrations", list(distinct), texts, prompt, [], *records)
        return self.backbone.represent(feedback, logger.debug)  # or each rollout would warn
