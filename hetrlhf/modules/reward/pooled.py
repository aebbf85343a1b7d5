"""One reward for everyone: the paper's Naive."""

import copy
from dataclasses import replace
from typing import ClassVar, Literal, cast

import torch

from hetrlhf.data.datamodule import run_seed
from hetrlhf.errors import InputError
from hetrlhf.feedback.ratings import compared, on_all_axes, on_one_axis, require_variation
from hetrlhf.feedback.records import TRAIN, Feedback, Kind
from hetrlhf.functional.likelihoods import Link
from hetrlhf.models.backbone import Backbone, BackboneConfig, open_backbone
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.config import DEPTHS
from hetrlhf.models.descent import seeded
from hetrlhf.models.head import Head, HeadType
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.linear_head import LinearHead, starting_weights
from hetrlhf.models.raters import Raters
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.storable import described
from hetrlhf.modules.optimizer import OptimizerConfig
from hetrlhf.modules.reward.base import RewardModule
from hetrlhf.runs.manifest import source_config

_WORKING_RANK = 8
Estimator = Literal["bayesian", "plain"]


class PooledReward(RewardModule):
    """One reward for everyone."""

    kinds: ClassVar[tuple[Kind, ...]] = ("comparisons", "rankings", "ratings", "mixed")
    personal: ClassVar[bool] = False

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
        head: HeadType | None = None,
        likelihood: Likelihood | None = None,
    ) -> None:
        """
        Args:
            backbone: the pretrained model, and how much of it trains.
            optimizer: AdamW's settings.
            estimator: bayesian learns how far to shrink; plain is the paper's maximum likelihood. The
                default is plain for a pooled model that fine-tunes a causal or a reward model, or
                with a probit link, a projection or a bound, and bayesian otherwise.
            link: turns a difference of rewards into a probability.
            projection: project the features to this many dimensions before the heads.
            bound: the largest norm of a head.
            ridge: the plain estimator's penalty on its head; 0 is the paper's.
            solver: on a fully frozen backbone, exact fits the head in one step; sgd trains the plain
                estimator's head by AdamW, as the paper does.
            head: a head of your own, or a peer's, in place of the estimator's.
            likelihood: a model of comparisons of your own, for any head.
        """
        super().__init__(backbone, optimizer)
        needs_plain = link != "logistic" or projection is not None or bound is not None or solver == "sgd"
        if estimator == "bayesian" and needs_plain:
            raise InputError("model.link, projection, bound and solver are settings of the plain estimator")
        if not ridge >= 0 or any(value is not None and not value > 0 for value in (projection, bound)):
            raise InputError(
                "model.projection and model.bound must be positive, and model.ridge not negative"
            )
        if (head and (estimator or projection or bound)) or (link != "logistic" and (head or likelihood)):
            raise InputError("model.head and model.likelihood replace model.estimator and its settings")
        shrinks = (self.personal or self.backbone_config.frozen == 1) and not self.has_own_losses()
        self.bayesian = estimator == "bayesian" if estimator else shrinks and not (needs_plain or head)
        self._open = not (estimator or needs_plain or head or self.has_own_losses())
        self.bayesian |= self._open and bool(self.backbone_config.also)
        if self.backbone_config.also and not self.bayesian:
            raise InputError("only the bayesian estimator reads model.backbone.also")
        self.link, self.projection, self.bound, self.ridge = link, projection, bound, ridge
        self.estimator, self.solver = estimator, solver
        self.aside.head, self.aside.likelihood = head, likelihood

    def usable(self, feedback: Feedback) -> Feedback:
        if self.has_own_losses():
            return feedback
        feedback = (on_all_axes if self.learns_all_axes() else on_one_axis)(feedback)
        if len(training := feedback.part(TRAIN)):
            require_variation(training)
        return feedback

    def learns_all_axes(self) -> bool:
        return self.bayesian and self.personal

    def load_backbone(self) -> Backbone:
        config = source_config(self.backbone_config, for_reward=True)
        if self.bayesian and config.frozen == 1:
            config = replace(config, depths=config.depths or DEPTHS)
        backbone = open_backbone(config)
        self.bayesian |= self._open and not (backbone.text.causal or backbone.parts.existing)
        return backbone

    def has_rivals(self) -> bool:
        return self.bayesian and self.estimator is None and (self.personal or self.takes_steps())

    def rivals(
        self, working: RewardModel, representation: Representation, training: Feedback
    ) -> dict[str, RewardModel]:
        """The head that trained with the backbone, which callbacks watched."""
        return {"trained": working} if self.takes_steps() else {}

    def takes_steps(self) -> bool:
        return super().takes_steps() or self.solver == "sgd"

    def fits_head(self) -> bool:
        if self.aside.head is None:
            return not (self.bayesian or self.takes_steps())
        return self.solver == "exact" and not self.has_own_losses()

    def needs_final_features(self) -> bool:
        # One member's anchor shifts every score alike, which is not worth a sixth of an epoch.
        pooled = self.working.member_kind == "population"
        return self.bayesian or self.fits_head() or self.may_fall_back() or not pooled

    def may_fall_back(self) -> bool:
        tuned = not self.backbone.fully_frozen and self.optimizer_config.learning_rate > 0
        return tuned and self.backbone.parts.existing and not (self.aside.head or self.has_own_losses())

    def start(self, backbone: Backbone, training: Feedback) -> RewardModel:
        width, members = backbone.width, len(training.annotators) if self.personal else 1
        # A few gradient steps would not find the weight of one good column among hundreds of features.
        started = backbone.parts.existing or (bool(backbone.columns) and self.takes_steps())
        if self.aside.head:
            head = self.aside.head(width, members)
            self.hparams["head"] = described(head)  # in a checkpoint, this stands in for what made it
        elif self.bayesian and self.personal:  # low-rank and shrunk, so the features suit the final head
            head = LinearHead(width, members, _WORKING_RANK, ridge=self.ridge, tied=True, started=started)
        else:
            head = LinearHead(
                width, members, self.projection, self.bound, self.link, self.ridge, started=started
            )
        if not isinstance(head, Head) or (self.takes_steps() and not list(head.parameters())):
            raise InputError("model.head must make a Head, with parameters unless the backbone is frozen")
        head.likelihood = copy.deepcopy(self.aside.likelihood or head.likelihood)
        if training.rated and not self.has_own_losses():
            raters = Raters.of(training)
            head.raters = raters if self.personal else raters.strangers(1)
        if started and not self.aside.head:
            unread = backbone.described(
                training, torch.zeros(len(training.responses), backbone.parts.encoded)
            )
            head.start = starting_weights(unread, compared(training), head.likelihood)
        make = RewardModel.personal if self.personal else RewardModel.pooled
        return make(backbone, head, training.annotators)

    def finish(self, working: RewardModel, representation: Representation, training: Feedback) -> RewardModel:
        if self.bayesian:
            return working.with_head(bayesian_like(working, representation, training, self.personal))
        records = representation, training, working.member_of(training)
        if self.untuned:
            cast(LinearHead, working.head).restart(*records)
        working.head.calibrate(*records)
        return working


def bayesian_like(
    model: RewardModel, items: Representation, training: Feedback, personal: bool
) -> BayesianHead:
    """A Bayesian head under the likelihood of `model`: for each of its members, or one for everyone."""
    head = BayesianHead(model.backbone.width, *((len(model.members), None) if personal else (1, 0)))
    with seeded(run_seed()):
        return head.replaced(likelihood=model.head.likelihood).fit(items, training, model.member_of(training))
