"""A head for each annotator on a shared representation (Alg 1)."""

from hetrlhf.data.datamodule import run_seed
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import ANONYMOUS, TRAIN, Feedback
from hetrlhf.models.backbone import Backbone
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.head import Head, Representation
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.reward import RewardModel
from hetrlhf.modules.reward.pooled import PooledReward

_WORKING_RANK = 8


class SharedReward(PooledReward):
    """A head for each annotator: on the general representation, or the linear one if all is frozen."""

    def shrinks_by_default(self) -> bool:
        return True

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        if (feedback.part(TRAIN).annotator == ANONYMOUS).all():
            raise InputError(
                f"{feedback.source}: missing column 'annotator', which this model needs; "
                "if it has another name, pass --data.columns.annotator NAME"
            )

    def start(self, backbone: Backbone, training: Feedback) -> RewardModel:
        members = len(training.annotators)
        if self.bayesian:
            # Low-rank and shrunk like the final head, so the backbone learns features that suit it.
            head = LinearHead(backbone.width, members, _WORKING_RANK, ridge=self.ridge, tied=True)
        else:
            head = self.plain_head(backbone, members)
        return self.with_members(backbone, head, training)

    def has_rivals(self) -> bool:
        return self.bayesian and self.estimator is None

    def rivals(
        self, working: RewardModel, representation: Representation, training: Feedback
    ) -> dict[str, RewardModel]:
        """One reward for everyone, and the head that trained with the backbone, which callbacks watched."""
        pooled = fit_bayesian_head(representation, training, rank=0, seed=run_seed())
        found = {
            "pooled": self.with_members(
                working.backbone, pooled.shared_by(len(training.annotators)), training
            )
        }
        return found if self.solves_head() else found | {"trained": working}

    def bayesian_head(self, representation: Representation, training: Feedback) -> Head:
        return fit_bayesian_head(representation, training, seed=run_seed())

    def with_members(self, backbone: Backbone, head: Head, training: Feedback) -> RewardModel:
        return RewardModel.personal(backbone, head, training.annotators)
