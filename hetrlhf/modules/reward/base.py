"""What every reward LightningModule does. A subclass says which head trains, and how it is finished."""

import copy
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor

from hetrlhf.data.datamodule import run_seed
from hetrlhf.data.loader import Batch, Batching
from hetrlhf.errors import InputError
from hetrlhf.feedback.records import TRAIN, VALIDATION, Feedback, Kind
from hetrlhf.metrics.measure import log_loss, measure, metric_for
from hetrlhf.models.backbone import Backbone, BackboneConfig, open_backbone
from hetrlhf.models.descent import seeded
from hetrlhf.models.representation import Representation
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.reward.overfitting import UNCHECKED, held_out_share, may_overfit
from hetrlhf.models.reward.soundness import require_sound
from hetrlhf.modules.base import FeedbackModule, Rows
from hetrlhf.modules.optimizer import OptimizerConfig, adamw
from hetrlhf.runs.manifest import source_config
from hetrlhf.runs.reward import packed, unpacked
from hetrlhf.runtime.devices import working_on
from hetrlhf.training.bank import FeatureBank
from hetrlhf.training.parts import parts_of_step
from hetrlhf.training.ranks import over_ranks
from hetrlhf.training.starting_weights import StartingWeights

_ENOUGH_TO_TUNE = 1000  # records, where no validation row says whether tuning a reward checkpoint helped


class _Finished(NamedTuple):
    model: tuple[dict[str, Any], dict[str, Tensor]]
    choice: dict[str, Any]
    loss: float | None


class RewardModule(FeedbackModule):
    """Trains in two stages: gradient steps on the backbone and a head, then `finish_fit` on fixed features.

    On a fully frozen backbone there is only the second stage, and an epoch is a single step.
    """

    kinds: ClassVar[tuple[Kind, ...]] = ("comparisons", "rankings")
    working: RewardModel
    """The model that the gradient steps train."""

    _stamp = 0  # counts the times that the backbone's weights have changed

    def __init__(
        self, backbone: BackboneConfig | None = None, optimizer: OptimizerConfig | None = None
    ) -> None:
        super().__init__(backbone, optimizer)
        self.choice: dict[str, Any] = {}
        """Where there were `rivals`: the name of the head `kept`, and each one's `validation_log_loss`."""
        self.layers: dict[str, Any] = {}
        """Where it `may_fall_back`: the same, of the `tuned` layers and the `untuned` ones."""
        self.aside = SimpleNamespace(finished=None, start=None)
        """Modules that must stay out of the state_dict, and where they are when this one moves."""

    def start(self, backbone: Backbone, training: Feedback) -> RewardModel:
        """The `working` model."""
        raise NotImplementedError

    def finish(self, working: RewardModel, representation: Representation, training: Feedback) -> RewardModel:
        """The model to keep. `working` has a copy of the head on the CPU, after its `fit` if `fits_head`."""
        return working

    def rivals(
        self, working: RewardModel, representation: Representation, training: Feedback
    ) -> dict[str, RewardModel]:
        """If `has_rivals`: models by name, to replace `finish`'s if the validation rows favour one."""
        raise NotImplementedError

    def has_rivals(self) -> bool:
        return False

    def may_fall_back(self) -> bool:
        """Whether the backbone began as a reward, which is kept if tuning its layers did not help."""
        return False

    def needs_final_features(self) -> bool:
        """Whether to encode the training texts again with the final weights, for `finish` and the anchors."""
        return True

    def takes_steps(self) -> bool:
        """Whether there is a first stage."""
        return not self.backbone.fully_frozen or self.has_own_losses()

    def has_own_losses(self) -> bool:
        """Only gradient steps follow a subclass's `record_losses`, so they alone then train its head."""
        return type(self).record_losses is not RewardModule.record_losses

    def fits_head(self) -> bool:
        """Whether the second stage begins with the head's own `fit`."""
        return not self.takes_steps()

    def check(self, feedback: Feedback) -> None:
        super().check(feedback)
        self.backbone_config.require_something_to_read(feedback)

    def load_backbone(self) -> Backbone:
        return open_backbone(source_config(self.backbone_config, for_reward=True))

    def record_losses(self, representation: Representation, feedback: Feedback) -> Tensor:
        """[records], for records whose items index `representation`."""
        member = self._lookup[feedback.annotator].to(self.device)
        return self.working.head.loss(representation, feedback, member)

    @property
    def backbone(self) -> Backbone:
        return self.aside.backbone

    @property
    def reward_model(self) -> RewardModel:
        """What `finish_fit` made."""
        if self.aside.finished is None:
            raise InputError("this module has no finished model yet: fit it, or call its `finish_fit`")
        return self.aside.finished

    @property
    def untuned(self) -> bool:
        """Whether the backbone is back at the weights that it began with."""
        return bool(self.aside.start and self.aside.start.in_use)

    @property
    def batching(self) -> Batching:
        return Batching(self.rows.feedback, whole=not self.takes_steps())

    def load_models(self, checkpoint: dict[str, Any] | None) -> None:
        self.aside.backbone = self.load_backbone()
        if checkpoint:
            self.working = unpacked(self.backbone, *checkpoint["working"]).train()
            self._keep_start()

    @classmethod
    def load_from_checkpoint(cls, *where: Any, **settings: Any) -> Self:
        (module := super().load_from_checkpoint(*where, **settings)).finish_fit()
        return module

    def configure_model(self) -> None:
        super().configure_model()
        self._keep_start()

    def make_bank(self, feedback: Feedback) -> FeatureBank:
        if not hasattr(self, "working"):
            self.backbone.fit_columns(feedback.part(TRAIN))
        return FeatureBank(self.backbone, feedback)

    def build(self, feedback: Feedback) -> None:
        if not hasattr(self, "working"):
            self.working = self.start(self.backbone, feedback.part(TRAIN).compact())
        if self.takes_steps():  # now, and not after hours of them
            require_sound(self.working.head, self.rows.bank.stored[:8], len(self.working.members))
        self._lookup = self.working.member_lookup(feedback)
        self._trained = torch.zeros(len(feedback), dtype=torch.bool)

    def finish_fit(self) -> RewardModel:
        if self.aside.finished is None and self.training_rows:
            held = self.training_rows.feedback.part(VALIDATION)
            layers = ["untuned", "tuned"] if self.aside.start else ["tuned"]
            if self.aside.start and not len(held.pairs()):
                layers = ["untuned" if self.counts["train_records"] < _ENOUGH_TO_TUNE else "tuned"]
            found = {name: self._finished_with(name, held) for name in layers}
            losses = {name: own.loss for name, own in found.items() if own.loss is not None}
            kept = min(losses, key=losses.__getitem__, default=layers[0])
            self.layers = {"kept": kept, "validation_log_loss": losses} if self.aside.start else {}
            self.aside.finished, self.choice = unpacked(self.backbone, *found[kept].model), found[kept].choice
        self._use(self.layers.get("kept", "tuned"))
        return self.reward_model

    def training_features(self, fresh: bool) -> tuple[Representation, Feedback]:
        """The records trained on, renumbered, and their items' features."""
        trained, feedback = self._trained_on_any_rank().numpy(), cast(Rows, self.training_rows).feedback
        training = feedback.select(trained if trained.any() else feedback.split == TRAIN)
        return self.features_of(training, fresh), training.compact()

    def features_of(self, records: Feedback, fresh: bool = True) -> Representation:
        """For the items of `records.compact()`: from the present weights, or from when each last trained."""
        bank, oldest = cast(Rows, self.training_rows).bank, self._stamp * fresh
        with torch.inference_mode(False):
            return bank.fetch_together(records.mentioned_items(), self._stamp, oldest, self.trainer.strategy)

    def configure_optimizers(self) -> Any:
        return adamw(self.optimizer_config, self.backbone, self.working.head)

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        self._trained[batch.records] |= batch.weight > 0
        head = self.working.head
        if not self.takes_steps():
            self.finish_fit()
            return 0 * sum(map(torch.sum, head.parameters()), torch.zeros((), requires_grad=True))
        self.aside.finished = None
        self._use("tuned")
        losses = [partial(self._summed_loss, part) for part in parts_of_step(batch.feedback, self.rows.bank)]
        loss, total = self.backward_in_parts(losses, batch.weight)
        self.log_loss(total, batch.weight * len(batch.records))
        # Each record carries an equal part of the prior.
        return loss + head.penalty() * len(batch.records) / self.counts["train_records"] * batch.weight

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._stamp += not self.backbone.fully_frozen

    def on_validation_start(self) -> None:
        """Outside a fit, it is the finished model that is asked about."""
        feedback, fitting = self.rows.feedback, self.trainer.state.fn == "fit"
        model = self.aside.measured = (self.aside.finished or self.working) if fitting else self.finish_fit()
        if model.member_kind == "axis" and feedback.axes != model.members:
            raise InputError(f"{feedback.source}: set data.axes to the model's, {model.members}")
        if feedback.rated and not (model.axes or self.has_own_losses()):
            raise InputError(f"{feedback.source}: it holds ratings, and the model learned from comparisons")
        self.aside.lookup = model.member_lookup(feedback)
        self.aside.metric = metric_for(feedback).to(self.device)

    on_test_start = on_validation_start

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        if batch.weight:
            items, feedback = batch.feedback.with_own_items()
            with torch.autocast(self.device.type, enabled=False):
                features = self.rows.bank.fetch(items, self._stamp, self._stamp)
                features = features.to(self.device) if self.aside.measured is self.working else features
                measure(self.aside.metric, self.aside.measured.head, features, feedback, self.aside.lookup)

    test_step = validation_step

    def computed(self) -> dict[str, Any]:
        return self.aside.metric.compute()

    def predict_step(self, batch: Batch, batch_index: int) -> Tensor:
        """The rewards of each row's responses, in the row's order, under its annotator: [rows, responses]."""
        model, rows = self.reward_model, batch.feedback.compact()
        items, member = torch.from_numpy(rows.items), model.member_of(rows)[:, None]
        with torch.autocast(self.device.type, enabled=False):
            return model.head(self.backbone.represent(rows), items, member)[: None if batch.weight else 0]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["working"], checkpoint["choice"] = packed(self.working), self.choice
        if self.aside.start:
            checkpoint["layers"] = self.layers
            self.aside.start.put_trained_into(checkpoint["state_dict"])
        checkpoint["finished"] = self.aside.finished and packed(self.aside.finished)
        if rows := self.training_rows:
            checkpoint["trained_records"] = self._trained_on_any_rank()[rows.feedback.split == TRAIN]
            if not (self.needs_final_features() or self.backbone.fully_frozen):
                # The finished model is summarised from these, and the weights that gave them are gone.
                bank, items = rows.bank, rows.feedback.part(TRAIN).mentioned_items()
                bank.share(items, self.trainer.strategy)
                checkpoint["features"] = (bank.stored.features[items], bank.stamp[items], self._stamp)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"].pop("working.mean_basis", None)  # format 1 kept zeros there
        super().on_load_checkpoint(checkpoint)
        # With no data to finish it on, a head stays as the gradient steps left it.
        finished = checkpoint.get("finished") or (None if self.training_rows else checkpoint["working"])
        self.aside.finished = finished and unpacked(self.backbone, *finished)
        self.choice, self.layers = checkpoint.get("choice", {}), checkpoint.get("layers", {})
        self.layers = self.layers if checkpoint.get("finished") else {}
        self._use("tuned")
        if rows := self.training_rows:
            self._trained[rows.feedback.split == TRAIN] = checkpoint.get("trained_records", True)
            rows.bank.forget()
            if "features" in checkpoint:
                items = rows.feedback.part(TRAIN).mentioned_items()
                rows.bank.stored.features[items], rows.bank.stamp[items], self._stamp = checkpoint["features"]

    def _keep_start(self) -> None:
        """Before a checkpoint's weights are loaded."""
        if self.aside.start is None and self.may_fall_back():
            self.aside.start = StartingWeights(self, self.backbone)

    def _use(self, layers: str) -> None:
        self._stamp += bool(self.aside.start and self.aside.start.use(layers == "untuned"))

    def _finished_with(self, layers: str, held: Feedback) -> _Finished:
        """The first rank does it for all, so that they cannot disagree on a head or a cluster."""
        self.trainer.strategy.barrier()
        self._use(layers)
        representation, training = self.training_features(fresh=self.needs_final_features())
        judged, own = (self.features_of(held), held.compact()) if len(held.pairs()) else None, None
        if self.trainer.is_global_zero:
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False), seeded(run_seed()):
                own = self._finish(representation, training, judged)
        return cast(_Finished, self.trainer.strategy.broadcast(own))

    @torch.enable_grad()
    def _finish(
        self, representation: Representation, training: Feedback, held: tuple[Representation, Feedback] | None
    ) -> _Finished:
        working = copy.deepcopy(self.working, {id(self.backbone): self.backbone})
        records = representation, training, working.member_of(training)
        working.head.cpu().eval()
        if self.fits_head():
            working.head = working.head.fit(*records).eval()
        else:
            with torch.no_grad():
                working.head.observe(*records)
        model = self.finish(working, representation, training)
        first = "pooled" if model.member_kind == "population" else "personal"
        models, losses = {first: model}, {}
        if held and (self.has_rivals() or self.aside.start):
            models |= self.rivals(working, representation, training) if self.has_rivals() else {}
            losses = {
                name: log_loss(own.head, *held, own.member_lookup(held[1]), model.head)
                for name, own in models.items()
            }
        model = models[kept := min(losses, key=losses.__getitem__, default=first)]
        with working_on(self.device):
            model.summarise(representation, training)
        if (head := model.head).held_out_share is None and may_overfit(model):
            head.held_out_share = held_out_share(head, *held, model.member_of(held[1])) if held else UNCHECKED
        choice = {"kept": kept, "validation_log_loss": losses} if len(losses) > 1 else {}
        return _Finished(packed(model), choice, losses.get(kept))

    def _summed_loss(self, records: Feedback) -> Tensor:
        items, records = records.with_own_items()
        return self.record_losses(self.rows.bank.encode(items, self._stamp), records).sum()

    def _trained_on_any_rank(self) -> Tensor:
        return over_ranks(self._trained.int(), "max", self.trainer.strategy).bool()
