"""What reward and policy LightningModules share: reading before loading, precision, and checkpoints."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from torch import Tensor

from hetrlhf.data.datamodule import FeedbackDataModule, leave_out, training_digest
from hetrlhf.data.loader import Batch, Batching
from hetrlhf.errors import InputError
from hetrlhf.feedback.identity import prompt_keys, record_keys, trained_keys
from hetrlhf.feedback.read import require_kind
from hetrlhf.feedback.records import TEST, TRAIN, VALIDATION, Feedback, Kind
from hetrlhf.models.config import BackboneConfig, Format1Backbone
from hetrlhf.models.policy import Policy
from hetrlhf.models.reward import RewardModel
from hetrlhf.modules.optimizer import OptimizerConfig
from hetrlhf.runs.folder import load, save
from hetrlhf.runs.manifest import FORMAT_VERSION, read_manifest, require_text_reward, source_config
from hetrlhf.runtime.devices import working_on
from hetrlhf.runtime.mapped import mapped_weights
from hetrlhf.runtime.packed_model import PackedModel
from hetrlhf.runtime.sharding import gathered
from hetrlhf.training import checkpoint_files, checkpoints
from hetrlhf.training.bank import TokenBank
from hetrlhf.training.board import log_metrics
from hetrlhf.training.hyperparameters import arguments_of, as_data, configured
from hetrlhf.training.parts import StepInParts
from hetrlhf.training.screening import screened
from hetrlhf.training.strategy import ShardedStrategy
from hetrlhf.training.trainer_settings import DTYPES, require_supported

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows:
    """A module's own view of a DataModule."""

    data: FeedbackDataModule
    feedback: Feedback
    bank: Any


class FeedbackModule(StepInParts):
    """Anything that `hetrlhf fit` trains."""

    kinds: ClassVar[tuple[Kind, ...]]
    responses_only: ClassVar[bool] = False
    """Whether a table's ranks, ratings and probabilities are ignored."""
    monitor: ClassVar[tuple[str, str] | None] = None
    """The validation metric by which `fit` keeps the best weights, and whether its min or its max is best."""
    counts: dict[str, int]
    """For metrics.json: train_records, train_tokens, truncated and dropped."""
    rows: Rows
    """Those that the Trainer is going through."""
    training_rows: Rows | None = None

    def __init__(
        self, backbone: BackboneConfig | None = None, optimizer: OptimizerConfig | None = None
    ) -> None:
        """
        Args:
            backbone: the pretrained model, and how much of it trains.
            optimizer: AdamW's settings.
        """
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.hparams.update(as_data(dict(self.hparams)))
        self.backbone_config = configured(BackboneConfig, backbone)
        self.optimizer_config = configured(OptimizerConfig, optimizer)
        self.strict_loading = False  # checkpoints leave the frozen weights out
        self.results: dict[str, dict[str, Any]] = {}
        """The latest metrics on each held-out split."""
        self.notes: list[str] = []
        """What the run decided for itself, for the log and metrics.json."""
        self.reward_models: list[RewardModel] = []
        """Reward runs that training consults: placed and sharded with the backbone, and not saved."""
        self.sources: dict[str, str] = {}
        """A digest of each thing that a resumed run reads again, since checkpoints leave it out."""
        self._trained_on: dict[str, Any] = {}  # the training rows' digest and keys, which a checkpoint keeps
        self._loss: tuple[Tensor, float] | None = None

    @property
    def backbone(self) -> PackedModel:
        """The pretrained model that is being trained."""
        raise NotImplementedError

    def check(self, feedback: Feedback) -> None:
        """Refuse feedback that is unsuitable for training. It runs before the backbone loads."""
        require_kind(feedback, self.kinds, type(self).__name__)

    def usable(self, feedback: Feedback) -> Feedback:
        """The records as this module's steps want them."""
        return feedback

    def load_models(self, checkpoint: dict[str, Any] | None) -> None:
        """Load all that needs no data; with a `checkpoint`, all that its weights belong to."""
        raise NotImplementedError

    def make_bank(self, feedback: Feedback) -> Any:
        """What is kept for each item of a table, such as its tokens."""
        raise NotImplementedError

    def screen(self, feedback: Feedback, bank: Any) -> tuple[Feedback, dict[str, int]]:
        """The records that are still of use once tokenised, and the `counts`."""
        return screened(feedback, bank)

    def build(self, feedback: Feedback) -> None:
        """Make all that depends on the training rows."""

    def finish_fit(self) -> RewardModel | Policy:
        """Take the last step of fitting, if it is not yet taken: the result is what `hetrlhf.load` will give.

        Every rank must call it. A Trainer does so after the last epoch.
        """
        raise NotImplementedError

    def computed(self) -> dict[str, Any]:
        """The metrics that the held-out steps have gathered, over all ranks."""
        raise NotImplementedError

    @property
    def batching(self) -> Batching:
        """What the DataModule serves."""
        return Batching(self.rows.feedback)

    def prepare(self, data: FeedbackDataModule, strategy: Strategy | None = None) -> None:
        """Read and check the training data, then build the model. Once is enough."""
        if self.training_rows is None or self.training_rows.data is not data:
            self.check(feedback := data.split(self.responses_only))
            feedback = self.usable(feedback)
            if not self._trained_on:
                device = strategy.root_device if strategy else self.device
                with mapped_weights() if isinstance(strategy, ShardedStrategy) else working_on(device):
                    self.load_models(None)
                self.sources |= checkpoints.backbone_digests(self.backbone)
            feedback, counts = self.screen(feedback, bank := self.make_bank(feedback))
            digest, training = training_digest(feedback), feedback.part(TRAIN)
            if self._trained_on and digest != self._trained_on["digest"]:
                raise InputError(f"{feedback.source}: this module was built for other training rows")
            keys = trained_keys(training) if training.items.size else np.unique(prompt_keys(training))
            self._trained_on, self.counts = {"digest": digest, "keys": torch.from_numpy(keys)}, counts
            self.training_rows = self.rows = Rows(data, feedback, bank)
            self.build(feedback)
        self.rows = self.training_rows

    def source_config(self) -> BackboneConfig:
        """`backbone`, with a policy run's name replaced by the model that it trained."""
        return source_config(self.backbone_config)

    def add_reward_model(self, run: str) -> RewardModel:
        """Load a reward run into `reward_models`."""
        require_text_reward(read_manifest(run), run)
        self.reward_models.append(model := load(run, "fp32", "cpu", self.backbone_config.trust_remote_code))
        model.backbone.skip_caches()
        return model

    def log_loss(self, summed: Tensor, count: float) -> None:
        """Show as train/loss the sum of `summed` [] over the ranks, divided by the sum of `count`."""
        self._loss = (summed.detach(), count)

    def save(self, run: str | Path) -> None:
        """Write the finished model into a run folder. Every rank must call it."""
        model = self.finish_fit()
        if not torch.distributed.is_initialized() or not hasattr(self, "rows"):  # there may be no Trainer
            return save(model, run)
        self.trainer.strategy.barrier()
        with gathered(model, wanted=self.trainer.is_global_zero):
            if self.trainer.is_global_zero:
                save(model, run)
        self.trainer.strategy.barrier()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = "cpu", **settings: Any) -> Self:  # type: ignore[override]
        """The module as it was saved, sharded or not. It needs no data, and runs no code from the file."""
        checkpoint = checkpoint_files.read(Path(checkpoint_path), weights_only=True, in_pieces=False)
        checkpoints.require_known_format(checkpoint)
        if "trained_on" not in checkpoint:
            raise InputError(f"{checkpoint_path} is of format 1, with no settings; `fit --resume` reads it")
        settings = {name: own for name, own in settings.items() if name not in ("strict", "weights_only")}
        module = cls(**arguments_of(cls, checkpoint["hyper_parameters"], settings))
        if checkpoint["began_in_format"] == 1:
            module.backbone_config = Format1Backbone(**vars(module.backbone_config))
        module.load_models(checkpoint)
        module.sources |= checkpoints.backbone_digests(module.backbone)
        module._trained_on = checkpoint["trained_on"]
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=False)
        return module.to(map_location)

    def setup(self, stage: str) -> None:
        data, strategy = self.trainer.datamodule, self.trainer.strategy  # type: ignore[attr-defined]
        if not isinstance(data, FeedbackDataModule):
            raise InputError("pass a FeedbackDataModule: trainer.fit(module, datamodule=data)")
        require_supported(self.trainer)
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = checkpoint_files.CheckpointFiles()
        if stage == "fit" or not self._trained_on or (self.training_rows and self.training_rows.data is data):
            self.prepare(data, strategy)
        elif stage != "predict":
            self._hold_out(data, TEST if stage == "test" else VALIDATION)
        for model in self._packed_models:
            if not model.sharded:
                model.compute_in(DTYPES[self.trainer.precision])

    def configure_model(self) -> None:
        strategy = self.trainer.strategy
        if isinstance(strategy, ShardedStrategy):
            strategy.shard(self._packed_models)
        else:
            for reward_model in self.reward_models:
                reward_model.backbone.to(strategy.root_device)

    def on_after_backward(self) -> None:
        if self._loss is not None:
            (summed, count), self._loss = self._loss, None
            both = self.trainer.strategy.reduce(torch.stack([summed, summed.new_tensor(count)]), None, "sum")
            self.log("train/loss", both[0] / both[1], prog_bar=True, batch_size=1)

    def on_train_batch_start(self, batch: Batch, batch_index: int) -> None:
        self._started = time.perf_counter()

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_index: int) -> None:
        # What runs after an early stop would store states, rounded its own way, for a resumed run to read.
        self.backbone.stores_trunks = not self.trainer.should_stop
        if isinstance(self.rows.bank, TokenBank):
            tokens = self.trainer.world_size * self.rows.bank.encoded_length(batch.feedback)
            self.log("train/tokens_per_second", tokens / (time.perf_counter() - self._started), batch_size=1)

    def on_validation_epoch_end(self) -> None:
        self.trainer.strategy.barrier()  # the metrics' own collectives do not go through the strategy
        if not self.trainer.sanity_checking:
            split = "test" if self.trainer.testing else "validation"
            self.results[split] = self.computed()
            log_metrics(self, split, self.results[split])

    on_test_epoch_end = on_validation_epoch_end

    def on_predict_start(self) -> None:
        self.finish_fit()

    def on_train_epoch_end(self) -> None:
        """Finishing here puts the finished model in the last checkpoint."""
        trainer = self.trainer
        if trainer.current_epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps:
            self.on_train_end()

    def on_train_end(self) -> None:
        checkpoints.require_finite_weights(self)
        self.finish_fit()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.require_finite_weights(self)
        checkpoint |= {
            "format_version": FORMAT_VERSION,
            "began_in_format": 1 if self.backbone_config.as_format_1 else FORMAT_VERSION,
            "sources": self.sources,
            "revision": self.backbone.revision,
            "trained_on": self._trained_on,
        }
        checkpoints.leave_out_frozen(self, checkpoint)
        checkpoints.settle_position(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.require_known_format(checkpoint)
        checkpoints.require_same_sources(self.sources, checkpoint)
        checkpoints.require_all_trained(self, checkpoint)
        saved = checkpoint.get(FeedbackDataModule.__qualname__, {}).get("training_data")
        digest = checkpoint["trained_on"]["digest"] if "trained_on" in checkpoint else saved
        if self.training_rows and digest not in (None, self._trained_on["digest"]):
            raise InputError(f"cannot resume: the training rows of {self.rows.feedback.source} have changed")

    def _hold_out(self, data: FeedbackDataModule, split: int) -> None:
        """Another table's rows of this `split` or, if it names none, all its rows: less those trained on."""
        table = data.table(self.responses_only)
        require_kind(table, self.kinds, type(self).__name__)
        if not (table.split == split).any():
            table = replace(table, split=np.full(len(table), split))
        feedback = self.usable(table.part(split).compact())
        keys = record_keys(feedback) if feedback.items.size else prompt_keys(feedback)
        seen = np.isin(keys, self._trained_on["keys"])
        if seen.all():
            logger.warning(f"The module was trained on all {len(seen):,} records: they are not held out.")
        else:
            feedback = leave_out(feedback, seen, "the module was trained on them")
        self.rows = Rows(data, feedback, self.make_bank(feedback))

    @property
    def _packed_models(self) -> list[PackedModel]:
        models = [self.backbone, *(reward_model.backbone for reward_model in self.reward_models)]
        return [model for model in models if model.sides]
