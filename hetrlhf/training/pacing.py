"""Running the frozen trunk ahead of the steps, and measuring tokens a second."""

import time

from lightning import Trainer

from hetrlhf.data.loader import Batch
from hetrlhf.training.bank import TokenBank
from hetrlhf.training.parts import parts_of_step

STEPS_A_STRETCH = 32


class Pacer:
    """Cuts an epoch into stretches. The first step pays for a stretch's trunk, so rates are by stretch."""

    def __init__(self, bank: TokenBank) -> None:
        self.bank = bank
        self._end = 0

    def before_step(self, trainer: Trainer, batch: Batch, index: int) -> None:
        if 0 < index < self._end:
            return
        self._started = time.perf_counter()
        left = trainer.num_training_batches - index
        if trainer.max_steps > 0:
            left = min(left, (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
        steps = [batch.feedback, *batch.later(int(min(left, STEPS_A_STRETCH)) - 1)]
        self._end, self._tokens = index + len(steps), sum(map(self.bank.encoded_length, steps))
        self.bank.look_ahead(part for step in steps for part in parts_of_step(step, self.bank))

    def after_step(self, trainer: Trainer, index: int) -> None:
        if index + 1 == self._end:
            rate = trainer.world_size * self._tokens / (time.perf_counter() - self._started)
            for logger in trainer.loggers:
                logger.log_metrics({"train/tokens_per_second": rate}, trainer.global_step)
