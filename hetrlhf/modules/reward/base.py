"""What every reward LightningModule does. A subclass says which head trains, and how it is finished."""

import copy
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hetrlhf.data.datamodule import FeedbackDataModule
from hetrlhf.data.loader import Batch
from hetrlhf.feedback.records import TRAIN, VALIDATION, Feedback, Kind
from hetrlhf.metrics.measure import log_loss, measure, metric_for
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.head import Representation
from hetrlhf.models.objective import preference_loss
from hetrlhf.models.reward import RewardModel
from hetrlhf.modules.base import FeedbackModule
from hetrlhf.modules.optimizer import OptimizerConfig, adamw
from hetrlhf.training.bank import FeatureBank
from hetrlhf.training.pacing import Pacer
from hetrlhf.training.parts import parts_of_step, with_own_items
from hetrlhf.training.ranks import over_ranks
from hetrlhf.training.reporting import log_metrics


class RewardModule(FeedbackModule):
    """Trains in two stages: gradient steps on the backbone and a head, then `finish` on fixed features.

    On a fully frozen backbone there is only the second stage, and an epoch is a single step.
    """

    kinds: ClassVar[tuple[Kind, ...]] = ("comparisons", "rankings")
    working: RewardModel

    def __init__(
        self, backbone: BackboneConfig | None = None, optimizer: OptimizerConfig | None = None
    ) -> None:
        super().__init__(backbone, optimizer)
        self.choice: dict[str, Any] = {}
        """Where there were `rivals`: the name of the head `kept`, and each one's `validation_log_loss`."""
        self._stamp = 0  # counts the times that the backbone's weights have changed
        self._finished: list[RewardModel] = []  # in a list, to keep it out of checkpoints

    def start(self, backbone: Backbone, training: Feedback) -> RewardModel:
        """The model that the gradient steps train."""
        raise NotImplementedError

    def finish(self, working: RewardModel, representation: Representation, training: Feedback) -> RewardModel:
        """The model to keep. `working` has a copy of the trained head, on the CPU."""
        raise NotImplementedError

    def rivals(
        self, working: RewardModel, representation: Representation, training: Feedback
    ) -> dict[str, RewardModel]:
        """If `has_rivals`: models by name, to replace `finish`'s if the validation rows favour one."""
        raise NotImplementedError

    def has_rivals(self) -> bool:
        return False

    def needs_final_features(self) -> bool:
        """Whether to encode the training texts again with the final weights, for `finish` and the anchors."""
        return True

    def solves_head(self) -> bool:
        """Whether there is only the second stage."""
        return self.backbone.fully_frozen

    def load_backbone(self) -> Backbone:
        return Backbone(self.source_config())

    def record_losses(self, representation: Representation, feedback: Feedback) -> Tensor:
        """[records], for records whose items index `representation`."""
        items, head = torch.from_numpy(feedback.items).to(self.device), self.working.head
        scores = head(representation, items, self._lookup[feedback.annotator, None].to(self.device))
        return preference_loss(feedback.kind, scores, torch.from_numpy(feedback.values).to(scores), head.link)

    @property
    def backbone(self) -> Backbone:
        return self.bank.backbone

    @property
    def finished_model(self) -> RewardModel:
        return self.reward_model

    @property
    def reward_model(self) -> RewardModel:
        """The finished model, as `hetrlhf.load` will give it."""
        if not self._finished:
            representation, training = self.training_features(fresh=self.needs_final_features())
            held, judged = self.data.feedback.part(VALIDATION), None
            if self.has_rivals() and len(held.pairs()):
                judged = self.features_of(held), held.compact()
            # One rank fits it for all, so that they cannot disagree on a head or a cluster.
            model: Any = (
                self._finish(representation, training, judged) if self.trainer.is_global_zero else None
            )
            if self.trainer.world_size > 1:
                if model is not None:
                    del model.backbone
                model, self.choice = self.trainer.strategy.broadcast((model, self.choice))
                model.backbone = self.backbone
            self._finished, self._finished_lookup = [model], model.member_lookup(self.data.feedback)
        return self._finished[0]

    def _finish(
        self, representation: Representation, training: Feedback, held: tuple[Representation, Feedback] | None
    ) -> RewardModel:
        working = self.working
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            head = copy.deepcopy(working.head).cpu()
            copied = RewardModel(
                working.backbone, head, working.member_kind, working.members, working.annotators
            )
            model = self.finish(copied, representation, training)
            if held:
                models = {"personal": model} | self.rivals(copied, representation, training)
                losses = {
                    name: log_loss(each.head, *held, each.member_lookup(held[1]))
                    for name, each in models.items()
                }
                self.choice = {"kept": min(losses, key=losses.__getitem__), "validation_log_loss": losses}
                model = models[self.choice["kept"]]
            model.summarise(representation, training)
        return model

    def training_features(self, fresh: bool) -> tuple[Representation, Feedback]:
        """The records trained on, renumbered, and their items' features."""
        trained = self._trained_on_any_rank().numpy()
        training = self.data.feedback.select(trained if trained.any() else self.data.feedback.split == TRAIN)
        return self.features_of(training, fresh), training.compact()

    def features_of(self, records: Feedback, fresh: bool = True) -> Representation:
        """For the items of `records.compact()`: from the present weights, or from when each last trained."""
        oldest = self._stamp if fresh else 0
        with torch.inference_mode(False):
            return self.bank.fetch_together(
                records.mentioned_items(), self._stamp, oldest, self.trainer.strategy
            )

    def build(self, data: FeedbackDataModule) -> None:
        self.bank = FeatureBank(self.load_backbone(), data.feedback)
        self.screen(data, self.bank)
        data.whole = self.solves_head()
        self.working = self.start(self.backbone, data.feedback.part(TRAIN).compact())
        self._lookup = self.working.member_lookup(data.feedback)
        self._pacer = Pacer(self.bank)
        self.metric = metric_for(data.feedback)
        self._trained = torch.zeros(len(data.feedback), dtype=torch.bool)

    def configure_optimizers(self) -> Any:
        return adamw(self.optimizer_config, self.working.backbone, self.working.head)

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        self._trained[batch.records] |= batch.weight > 0
        head = self.working.head
        if self.solves_head():
            _ = self.reward_model
            return 0 * torch.stack([weight.sum() for weight in head.parameters()]).sum()
        self._finished.clear()
        losses = [partial(self._summed_loss, part) for part in parts_of_step(batch.feedback, self.bank)]
        loss, total = self.backward_in_parts(losses, batch.weight)
        self.log_loss(total, batch.weight * len(batch.records))
        # Each record carries an equal part of the prior.
        return loss + head.penalty() * len(batch.records) / self.counts["train_records"] * batch.weight

    def _summed_loss(self, records: Feedback) -> Tensor:
        items, records = with_own_items(records)
        return self.record_losses(self.bank.encode(items, self._stamp), records).sum()

    def on_train_batch_start(self, batch: Batch, batch_index: int) -> None:
        self._pacer.before_step(self.trainer, batch, batch_index)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_index: int) -> None:
        self._pacer.after_step(self.trainer, batch_index)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._stamp += not self.working.backbone.fully_frozen

    def on_train_end(self) -> None:
        super().on_train_end()
        _ = self.reward_model

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        if not batch.weight:
            return
        items, feedback = with_own_items(batch.feedback)
        with torch.autocast(self.device.type, enabled=False):
            representation = self.bank.fetch(items, self._stamp, self._stamp)
            if self._finished:
                measure(self.metric, self.reward_model.head, representation, feedback, self._finished_lookup)
            else:
                measure(
                    self.metric, self.working.head, representation.to(self.device), feedback, self._lookup
                )

    test_step = validation_step

    def on_validation_start(self) -> None:
        # Outside a fit, it is the finished model that is asked about.
        if self.trainer.state.fn != "fit":
            _ = self.reward_model

    on_test_start = on_validation_start

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["trained_records"] = self._trained_on_any_rank()[self.data.feedback.split == TRAIN]
        if not (self.needs_final_features() or self.backbone.fully_frozen):
            # The finished model is summarised from these, and the weights that gave them are gone.
            items = self._training_items
            self.bank.share(items, self.trainer.strategy)
            checkpoint["features"] = (self.bank.stored.features[items], self.bank.stamp[items], self._stamp)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if saved := checkpoint.get(type(self.data).__qualname__):
            self.data.load_state_dict(saved)  # Lightning would check the rows only after they are used here
        self._trained[self.data.feedback.split == TRAIN] = checkpoint["trained_records"]
        self._finished.clear()
        self.bank.forget()
        if "features" in checkpoint:
            items = self._training_items
            self.bank.stored.features[items], self.bank.stamp[items], self._stamp = checkpoint["features"]

    @property
    def _training_items(self) -> np.ndarray:
        return self.data.feedback.part(TRAIN).mentioned_items()

    def _trained_on_any_rank(self) -> Tensor:
        return over_ranks(self._trained.int(), "max", self.trainer.strategy).bool()

    def report(self, split: str) -> None:
        self.trainer.strategy.barrier()  # the metric's own collectives do not go through the strategy
        if not self.trainer.sanity_checking:
            self.results[split] = self.metric.compute()
            log_metrics(self, split, self.results[split])
        with torch.inference_mode(False):  # or a later fit could not add to its new states
            self.metric.reset()
