"""A head for each rated axis (Experiment 2)."""

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import TRAIN, Feedback
from hetrlhf.models.axes_head import AxesHead, common_scales
from hetrlhf.models.backbone import Backbone
from hetrlhf.models.head import POPULATION
from hetrlhf.models.reward import RewardModel
from hetrlhf.modules.reward.base import RewardModule


class AxesReward(RewardModule):
    """Regresses each axis of a ratings table; missing ratings are skipped."""

    kinds = ("ratings",)

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        for axis, ratings in zip(feedback.axes, feedback.part(TRAIN).values.T, strict=True):
            if np.isnan(ratings).all():
                raise InputError(f"{feedback.source}: no training row rates '{axis}'; see data.axes")

    def start(self, backbone: Backbone, training: Feedback) -> RewardModel:
        head = AxesHead(backbone.width, len(training.axes), common_scales(training.values))
        head.take_units(training.values)
        return RewardModel(
            backbone, head, "axis", training.axes, dict.fromkeys(training.annotators, POPULATION)
        )
