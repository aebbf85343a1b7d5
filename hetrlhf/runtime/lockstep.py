"""Keeping ranks in step while their passes differ.

A sharded layer is gathered from all ranks whenever one of them runs it, but ranks differ in their packs,
cache misses and decoding steps. So before each pass the ranks say what they want to do next, and all do the
first of those moves: a rank that wanted another one runs it on two dummy tokens, and asks again.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hetrlhf.runtime import pretrained
from hetrlhf.runtime.passes import Passes


class _Action(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    MEET = 2


class _Move(NamedTuple):
    """Moves are taken in ascending order, so a trunk comes before the passes that start from it."""

    action: int
    learns: int = False
    model: int = 0
    first_layer: int = 0
    stop_layer: int = 0


class _Held(NamedTuple):
    """A pass awaiting its backward. The loss is built on `cut`, so that its own backward is local."""

    root: Any
    states: Tensor
    cut: Tensor | None


class Lockstep:
    """One for all the sharded models of a run. Any other collective must come after `meet`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._models: list[tuple[Passes, Any]] = []
        self._units: list[Any] = []
        self._held: list[_Held] = []

    def enrol(self, sides: list[Passes], root: Any, layers: list[Any]) -> None:
        """`root` is the FSDP module that calls what it is given, and `layers` are those inside it."""
        self._units += [root, *layers]
        for passes in sides:
            trained = pretrained.is_trained(passes.model)
            passes.gate = partial(self._forward, len(self._models), trained)
            self._models.append((passes, root))

    def backward(self) -> None:
        """Carry the gradient that a loss has left on this rank's passes on through their layers."""
        self._follow_until(_Move(_Action.BACKWARD))
        self._backward()

    def meet(self) -> None:
        """Follow the others until all are here. Outside a step, every weight is then sharded again."""
        if self._units:
            self._follow_until(_Move(_Action.MEET))
            for unit in () if self._held else self._units:
                unit.reshard()

    def _forward(self, model: int, trained: bool, layers: range, run: Callable[[], Any]) -> Any:
        learns = trained and torch.is_grad_enabled() and pretrained.adapts(self._models[model][0].model)
        move = _Move(_Action.FORWARD, learns, model, layers.start, layers.stop)
        self._follow_until(move)
        return self._take(move, run, own=True)

    def _follow_until(self, wish: _Move) -> None:
        while (move := self._first_wish(wish)) != wish:
            if move.action == _Action.FORWARD:
                passes = self._models[move.model][0]
                with pretrained.using_adapter(passes.model, 0):
                    self._take(move, passes.idle(range(move.first_layer, move.stop_layer)), own=False)
            elif any(held.cut is not None for held in self._held):
                raise RuntimeError("when sharded, ranks cannot communicate between a pass and its backward")
            else:
                self._backward()

    def _first_wish(self, wish: _Move) -> _Move:
        own = torch.tensor(wish, device=self.device)
        wishes = [torch.empty_like(own) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(wishes, own)
        return _Move(*min(torch.stack(wishes).tolist()))

    def _take(self, move: _Move, run: Callable[[], Any], own: bool) -> Any:
        root = self._models[move.model][1]
        with torch.set_grad_enabled(bool(move.learns)):
            states = root(run)
        if not move.learns:
            return states
        self._held.append(_Held(root, states, states.detach().requires_grad_() if own else None))
        return self._held[-1].cut

    def _backward(self) -> None:
        while self._held:
            root, states, cut = self._held.pop()
            # Ranks reduce the gradients that exist, and only some of them have used the vocabulary head.
            for weight in root.outer_weights():
                if weight.requires_grad and weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
            with torch.autocast(self.device.type, enabled=False):
                states.backward(torch.zeros_like(states) if cut is None or cut.grad is None else cut.grad)
