"""One reward for everyone: the paper's Naive."""

from typing import Literal

from hetrlhf.data.datamodule import run_seed
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Feedback
from hetrlhf.functional.likelihoods import Link
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.head import Head, Representation
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.reward import RewardModel
from hetrlhf.modules.optimizer import OptimizerConfig
from hetrlhf.modules.reward.base import RewardModule

Estimator = Literal["bayesian", "plain"]


class PooledReward(RewardModule):
    """One reward for everyone."""

    def __init__(
        self,
        backbone: BackboneConfig | None = None,
        optimizer: OptimizerConfig | None = None,
        estimator: Estimator | None = None,
        link: Link = "logistic",
        projection: int | None = None,
        bound: float | None = None,
        ridge: float = 0.01,
        solver: Literal["exact", "sgd"] = "exact",
    ) -> None:
        """
        Args:
            backbone: the pretrained model, and how much of it trains.
            optimizer: AdamW's settings.
            estimator: bayesian learns how far to shrink; plain is the paper's maximum likelihood. The
                default is plain for a fine-tuned pooled model or with a probit link, a projection or a
                bound, and bayesian otherwise.
            link: turns a difference of rewards into a probability. Rankings always use Plackett-Luce.
            projection: project the features to this many dimensions before the heads.
            bound: the largest norm of a head.
            ridge: the plain estimator's penalty on its head; 0 is the paper's.
            solver: on a fully frozen backbone, exact fits the head in one step; sgd trains the plain
                estimator's head by AdamW, as the paper does.
        """
        super().__init__(backbone, optimizer)
        needs_plain = link != "logistic" or projection is not None or bound is not None or solver == "sgd"
        if estimator == "bayesian" and needs_plain:
            raise InputError("model.link, projection, bound and solver are settings of the plain estimator")
        if ridge < 0 or any(value is not None and value <= 0 for value in (projection, bound)):
            raise InputError(
                "model.projection and model.bound must be positive, and model.ridge not negative"
            )
        self.bayesian = (
            estimator == "bayesian" if estimator else not needs_plain and self.shrinks_by_default()
        )
        self.link, self.projection, self.bound, self.ridge = link, projection, bound, ridge
        self.estimator, self.solver = estimator, solver

    def solves_head(self) -> bool:
        return super().solves_head() and self.solver == "exact"

    def shrinks_by_default(self) -> bool:
        return self.backbone_config.frozen == 1

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        if feedback.kind == "rankings" and self.link != "logistic":
            raise InputError(f"{feedback.source}: rankings use Plackett-Luce, which has no probit form")

    def needs_final_features(self) -> bool:
        # One member's anchor shifts every score alike, which is not worth a sixth of an epoch.
        return self.bayesian or self.working.member_kind != "population"

    def start(self, backbone: Backbone, training: Feedback) -> RewardModel:
        return self.with_members(backbone, self.plain_head(backbone, members=1), training)

    def finish(self, working: RewardModel, representation: Representation, training: Feedback) -> RewardModel:
        if self.bayesian:
            return self.with_members(working.backbone, self.bayesian_head(representation, training), training)
        if self.solves_head() and isinstance(working.head, LinearHead):
            working.head.solve(representation, training, working.member_of(training))
        return working

    def plain_head(self, backbone: Backbone, members: int) -> LinearHead:
        return LinearHead(backbone.width, members, self.projection, self.bound, self.link, self.ridge)

    def bayesian_head(self, representation: Representation, training: Feedback) -> Head:
        return fit_bayesian_head(representation, training, rank=0, seed=run_seed())

    def with_members(self, backbone: Backbone, head: Head, training: Feedback) -> RewardModel:
        return RewardModel.pooled(backbone, head, training.annotators)
