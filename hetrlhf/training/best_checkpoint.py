"""Going back to the weights that a run's validation favoured."""

import math
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer


class BestCheckpoint(Callback):
    """Rewrites one checkpoint whenever a validation metric is at its best so far; `mode` is min or max."""

    def __init__(self, path: Path, monitor: str, mode: str) -> None:
        self.path, self.monitor, self.mode = path, monitor, mode
        self._least, self._behind = math.inf, False

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}({self.mode} {self.monitor})"

    def state_dict(self) -> dict[str, Any]:
        return {"least": self._least, "behind": self._behind}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._least, self._behind = state_dict["least"], state_dict["behind"]

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        value = trainer.callback_metrics.get(self.monitor)
        if value is None or trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        loss = trainer.strategy.broadcast(float(value) if self.mode == "min" else -float(value))
        if loss <= self._least:
            self._least, self._behind = loss, False
            trainer.save_checkpoint(self.path, weights_only=False)
        else:
            self._behind = self._least < math.inf

    def restore(self, module: LightningModule) -> int | None:
        """After a fit, load the best weights and return their step. Every rank must call it.

        A run whose last validation was its best keeps its last weights, even if it took more steps since.
        """
        if not self._behind:
            return None
        checkpoint = module.trainer.strategy.load_checkpoint(self.path, weights_only=True)
        module.on_load_checkpoint(checkpoint)
        module.trainer.strategy.load_model_state_dict(checkpoint, strict=False)
        return checkpoint["global_step"]
