"""What reward and policy LightningModules share: reading before loading, precision, and checkpoints."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import Tensor

from hetrlhf.data.datamodule import FeedbackDataModule
from hetrlhf.errors import InputError
from hetrlhf.feedback.read import require_kind
from hetrlhf.feedback.records import TRAIN, Feedback, Kind
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.mapped import mapped_weights
from hetrlhf.models.packed_model import PackedModel
from hetrlhf.models.policy import Policy
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.sharding import gathered
from hetrlhf.models.tokens import truncated_records
from hetrlhf.modules import checkpoints
from hetrlhf.modules.bank import TokenBank
from hetrlhf.modules.checkpoint_files import CheckpointFiles
from hetrlhf.modules.optimizer import OptimizerConfig
from hetrlhf.modules.parts import StepInParts
from hetrlhf.modules.screening import identical_as_encoded
from hetrlhf.modules.strategy import ShardedStrategy
from hetrlhf.runs.folder import load, save, trusts_remote_code
from hetrlhf.runs.manifest import FORMAT_VERSION, is_run, pretrained_source

logger = logging.getLogger(__name__)

_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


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
        """The latest figures on each held-out split."""
        self.judges: list[RewardModel] = []
        """Reward runs that training consults: placed and sharded with the backbone, and not saved."""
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
            self.data, self._view = data, data.view
        elif data is not self.data:
            raise InputError("this module was set up on other data; use hetrlhf.evaluate for new feedback")
        data.view = self._view

    def source_config(self) -> BackboneConfig:
        """`backbone`, with a policy run's name replaced by the model that it trained."""
        config = self.backbone_config
        trusted = config.trust_remote_code or (is_run(config.name) and trusts_remote_code())
        return replace(config, name=pretrained_source(config.name, trusted), trust_remote_code=trusted)

    def add_judge(self, run: str) -> RewardModel:
        """Load a reward run into `judges`."""
        judge = load(run, "fp32", "cpu", self.backbone_config.trust_remote_code)
        judge.backbone.skip_caches()
        self.judges.append(judge)
        return judge

    def screen(self, data: FeedbackDataModule, bank: TokenBank) -> None:
        """Leave out the training records that tokenising made pointless, and count the rest."""
        truncated = truncated_records(data.feedback.part(TRAIN), bank.tokens)
        if truncated:
            logger.info(
                f"{truncated:,} training records are cut to {bank.backbone.config.max_length:,} tokens."
            )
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

    def require_finite(self, loss: Tensor) -> None:
        """Stop before the update, so that the last checkpoint is of good weights."""
        if not loss.isfinite():
            raise InputError(
                f"the loss is not finite at step {self.global_step} ({loss.item()}): the weights have "
                "diverged, or the precision overflows; lower the learning rate. The last checkpoint stays"
            )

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
        if self.trainer.precision not in _DTYPES:
            raise InputError(
                f"trainer.precision must be one of {', '.join(_DTYPES)}, not {self.trainer.precision}"
            )
        strategy = self.trainer.strategy
        sharding = isinstance(strategy, ShardedStrategy)
        if isinstance(strategy, FSDPStrategy | ModelParallelStrategy) and not sharding:
            raise InputError("to shard, add --config conf/trainer/fsdp.yaml or use hetrlhf's ShardedStrategy")
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = CheckpointFiles()
        self.prepare(data, sharding)
        for model in self._packed_models:
            if not model.sharded:
                model.compute_in(_DTYPES[self.trainer.precision])

    def configure_model(self) -> None:
        strategy = self.trainer.strategy
        if isinstance(strategy, ShardedStrategy):
            strategy.shard(self._packed_models)
        else:
            for judge in self.judges:
                judge.backbone.to(strategy.root_device)

    @property
    def _packed_models(self) -> list[PackedModel]:
        return [self.backbone, *(judge.backbone for judge in self.judges)]

    def on_train_end(self) -> None:
        checkpoints.require_finite_weights(self)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.require_finite_weights(self)
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoints.leave_out_frozen(self, checkpoint)
        checkpoints.reopen_unfinished_epoch(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.require_known_format(checkpoint)
        checkpoints.require_all_trained(self, checkpoint)
