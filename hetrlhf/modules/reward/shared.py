"""A head for each annotator on a shared representation (Alg 1)."""

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import ANONYMOUS, TRAIN, Feedback
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel
from hetrlhf.modules.reward.pooled import PooledReward, bayesian_like


class SharedReward(PooledReward):
    """A head for each annotator: on the general representation, or the linear one if all is frozen."""

    personal = True

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        if (feedback.part(TRAIN).annotator == ANONYMOUS).all():
            raise InputError(
                f"{feedback.source}: missing column 'annotator', which this model needs; "
                "if it has another name, pass --data.columns.annotator NAME"
            )

    def rivals(
        self, working: RewardModel, representation: Representation, training: Feedback
    ) -> dict[str, RewardModel]:
        """One reward for everyone too."""
        if len(training.axes) > 1:  # they know only the first
            return {}
        pooled = bayesian_like(working, representation, training, False).shared_by(len(working.members))
        return {"pooled": working.with_head(pooled)} | super().rivals(working, representation, training)
