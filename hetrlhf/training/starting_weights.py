"""Going back to the weights that a backbone began with, and forth again."""

from typing import Any

import torch
from torch import nn

from hetrlhf.runtime.sharding import local


class StartingWeights:
    """Of the weights of `part` that `module` trains, this rank's share of whichever are not in use."""

    in_use = False

    def __init__(self, module: nn.Module, part: nn.Module) -> None:
        trained = {weight for weight in part.parameters() if weight.requires_grad}
        self._module = module
        self._aside = {
            name: local(weight).detach().to("cpu", copy=True)
            for name, weight in module.named_parameters()
            if weight in trained
        }

    def use(self, wanted: bool) -> bool:
        """Put the starting weights into the module, or the trained ones. Returns whether that is a change."""
        if wanted == self.in_use:
            return False
        with torch.inference_mode(False), torch.no_grad():
            for name, other in self._aside.items():
                weight = local(self._module.get_parameter(name))
                self._aside[name] = weight.to("cpu", copy=True)
                weight.copy_(other)
        self.in_use = wanted
        return True

    def put_trained_into(self, state: dict[str, Any]) -> None:
        """A checkpoint holds the trained weights, so that a longer run goes on from them."""
        for name, trained in self._aside.items() if self.in_use else ():
            state[name] = state[name].clone()
            local(state[name]).copy_(trained)
