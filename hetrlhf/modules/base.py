"""What reward and policy LightningModules share: reading before loading, precision, and checkpoints."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from hetrlhf.data.datamodule import FeedbackDataModule
from hetrlhf.errors import InputError
from hetrlhf.feedback.read import require_kind
from hetrlhf.feedback.records import TRAIN, Feedback, Kind
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.policy import Policy
from hetrlhf.models.reward import RewardModel
from hetrlhf.modules.optimizer import OptimizerConfig
from hetrlhf.runs.folder import load, save, trusts_remote_code
from hetrlhf.runs.manifest import FORMAT_VERSION, is_run, pretrained_source
from hetrlhf.runtime.mapped import mapped_weights
from hetrlhf.runtime.packed_model import PackedModel
from hetrlhf.runtime.sharding import gathered
from hetrlhf.runtime.tokens import truncated_records
from hetrlhf.training import checkpoints
from hetrlhf.training.bank import TokenBank
from hetrlhf.training.checkpoint_files import CheckpointFiles
from hetrlhf.training.parts import StepInParts
from hetrlhf.training.screening import identical_as_encoded
from hetrlhf.training.strategy import ShardedStrategy
from hetrlhf.training.trainer_settings import DTYPES, require_supported

logger = logging.getLogger(__name__)


class FeedbackModule(StepInParts):
    """Anything that `hetrlhf fit` trains."""

    kinds: ClassVar[tuple[Kind, ...]]
    responses_only: ClassVar[bool] = False
    """Whether a table's ranks, ratings and probabilities are ignored."""
    data: FeedbackDataModule
    counts: dict[str, int]
    """For metrics.json: train_records, train_tokens, truncated and dropped."""

    def __init__(
        self, backbone: BackboneConfig | None = None, optimizer: OptimizerConfig | None = None
    ) -> None:
        """
        Args:
            backbone: the pretrained model, and how much of it trains.
            optimizer: AdamW's settings.
        """
        super().__init__()
        self.backbone_config = backbone or BackboneConfig()
        self.optimizer_config = optimizer or OptimizerConfig()
        self.strict_loading = False  # checkpoints leave the frozen weights out
        self.results: dict[str, dict[str, Any]] = {}
        """The latest metrics on each held-out split."""
        self.reward_models: list[RewardModel] = []
        """Reward runs that training consults: placed and sharded with the backbone, and not saved."""
        self.sources: dict[str, str] = {}
        """A digest of each thing that a resumed run reads again, since checkpoints leave it out."""
        self._loss: tuple[Tensor, float] | None = None

    @property
    def backbone(self) -> PackedModel:
        """The pretrained model that is being trained."""
        raise NotImplementedError

    @property
    def finished_model(self) -> RewardModel | Policy:
        """The model as `hetrlhf.load` will give it. Every rank must ask for it."""
        raise NotImplementedError

    def build(self, data: FeedbackDataModule) -> None:
        """Load the backbone, and make all that depends on the checked data."""
        raise NotImplementedError

    def check(self, feedback: Feedback) -> None:
        """Refuse unsuitable feedback. It runs before the backbone loads."""
        require_kind(feedback, self.kinds, type(self).__name__)

    def prepare(self, data: FeedbackDataModule, for_sharding: bool = False) -> None:
        """Read and check the data, then build the model. Once is enough."""
        if not hasattr(self, "data"):
            data.view = data.as_read(self.responses_only)
            self.check(data.feedback)
            with mapped_weights() if for_sharding else nullcontext():
                self.build(data)
            self.sources |= checkpoints.backbone_digests(self.backbone)
            self.data, self._view = data, data.view
        elif data is not self.data:
            raise InputError("this module was set up on other data; use hetrlhf.evaluate for new feedback")
        data.view = self._view

    def source_config(self) -> BackboneConfig:
        """`backbone`, with a policy run's name replaced by the model that it trained."""
        config = self.backbone_config
        trusted = config.trust_remote_code or (is_run(config.name) and trusts_remote_code())
        return replace(config, name=pretrained_source(config.name, trusted), trust_remote_code=trusted)

    def add_reward_model(self, run: str) -> RewardModel:
        """Load a reward run into `reward_models`."""
        reward_model = load(run, "fp32", "cpu", self.backbone_config.trust_remote_code)
        reward_model.backbone.skip_caches()
        self.reward_models.append(reward_model)
        return reward_model

    def screen(self, data: FeedbackDataModule, bank: TokenBank) -> None:
        """Leave out the training records that tokenising made pointless, and count the rest."""
        truncated = truncated_records(data.feedback.part(TRAIN), bank.tokens)
        if truncated:
            logger.info(f"{truncated:,} training records are cut to {bank.backbone.text.longest:,} tokens.")
        identical: np.ndarray = identical_as_encoded(data.feedback, bank.tokens) & (
            data.feedback.split == TRAIN
        )
        data.leave_out(identical, "their responses are the same once tokenised and cut to length")
        training = data.feedback.part(TRAIN)
        self.counts = {
            "train_records": len(training),
            "train_tokens": bank.encoded_length(training),
            "truncated": truncated,
            "dropped": int(identical.sum()),
        }

    def log_loss(self, summed: Tensor, count: float) -> None:
        """Show as train/loss the sum of `summed` [] over the ranks, divided by the sum of `count`."""
        self._loss = (summed.detach(), count)

    def on_after_backward(self) -> None:
        if self._loss is not None:
            (summed, count), self._loss = self._loss, None
            both = self.trainer.strategy.reduce(
                torch.stack([summed, summed.new_tensor(count)]), reduce_op="sum"
            )
            self.log("train/loss", both[0] / both[1], prog_bar=True, batch_size=1)

    def save(self, run: str | Path) -> None:
        """Write the finished model into a run folder. Every rank must call it."""
        model = self.finished_model
        self.trainer.strategy.barrier()
        with gathered(model, wanted=self.trainer.is_global_zero):
            if self.trainer.is_global_zero:
                save(model, run)
        self.trainer.strategy.barrier()

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, FeedbackDataModule):
            raise InputError("pass a FeedbackDataModule: trainer.fit(module, datamodule=data)")
        require_supported(self.trainer)
        strategy = self.trainer.strategy
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = CheckpointFiles()
        self.prepare(data, isinstance(strategy, ShardedStrategy))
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

    @property
    def _packed_models(self) -> list[PackedModel]:
        return [self.backbone, *(reward_model.backbone for reward_model in self.reward_models)]

    def report(self, split: str) -> None:
        """Put the metrics that the held-out steps have gathered in `results`, and log them."""
        raise NotImplementedError

    def on_validation_epoch_end(self) -> None:
        self.report("validation")

    def on_test_epoch_end(self) -> None:
        self.report("test")

    def on_train_end(self) -> None:
        checkpoints.require_finite_weights(self)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.require_finite_weights(self)
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["began_in_format"] = 1 if self.data.as_format_1 else FORMAT_VERSION
        checkpoint["sources"], checkpoint["revision"] = self.sources, self.backbone.revision
        checkpoints.leave_out_frozen(self, checkpoint)
        checkpoints.settle_position(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.require_known_format(checkpoint)
        checkpoints.require_same_sources(self.sources, checkpoint)
        checkpoints.require_all_trained(self, checkpoint)
