"""When `hetrlhf fit` writes its checkpoint."""

import signal
import threading
import time
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

# Under SLURM, Lightning would answer SIGUSR1 by saving in the middle of a step, and load that unasked.
_ENDING = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGUSR1")]


class LastCheckpoint(Checkpoint):
    """Rewrites one checkpoint after each epoch, every so many minutes, and on a signal to end the run.

    It waits for the end of an optimiser step, since accumulated gradients are not saved.
    """

    def __init__(self, path: Path, minutes: float) -> None:
        self.path, self.seconds = path, 60 * minutes
        self._terminated = False

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        self._saved_at, self._step = time.monotonic(), trainer.global_step
        self._stopping = False
        # Lightning's handler would broadcast in the middle of whatever the ranks are exchanging.
        self._on_sigterm(lambda *_: setattr(self, "_terminated", True))

    def on_train_end(self, *_: Any) -> None:
        self._on_sigterm(signal.SIG_DFL)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        stepped, self._step = trainer.global_step > self._step, trainer.global_step
        # `max_time` may ask to stop between two batches of one step.
        self._stopping |= trainer.should_stop
        trainer.should_stop = self._stopping and stepped
        if stepped and not trainer.is_last_batch:
            due = self._terminated or time.monotonic() - self._saved_at >= self.seconds
            if trainer.strategy.reduce_boolean_decision(due, all=False):
                self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
        self._saved_at = time.monotonic()
        if trainer.strategy.reduce_boolean_decision(self._terminated, all=False):
            raise SystemExit(128 + signal.SIGTERM)

    def _on_sigterm(self, handler: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _ENDING:
                signal.signal(number, handler)
