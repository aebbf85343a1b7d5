"""Training's progress where the output is a log or a pipe, which a bar would fill with redrawings."""

import logging
import time
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Callback

logger = logging.getLogger(__name__)


class ProgressLines(Callback):
    def __init__(self, seconds: float = 30) -> None:
        self.seconds = seconds

    def on_train_start(self, *_: Any) -> None:
        self._shown = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *step: Any) -> None:
        if time.monotonic() - self._shown >= self.seconds:
            self._shown = time.monotonic()
            place = (
                f"Epoch {trainer.current_epoch}, batch {step[-1] + 1:,} of {trainer.num_training_batches:,}"
            )
            logger.info(place + "".join(f", {k} {v:.3g}" for k, v in trainer.progress_bar_metrics.items()))
