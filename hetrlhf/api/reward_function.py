"""`hetrlhf.reward_function`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from hetrlhf.api.opening import (
    Precision,
    Run,
    about_run,
    check_alpha_and_level,
    open_run,
    require_findable_annotators,
)
from hetrlhf.errors import InputError
from hetrlhf.feedback.io.cells import identifier
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.head import POPULATION
from hetrlhf.models.members import require_exact_ids
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.reward.doubt import Doubt
from hetrlhf.models.reward.objective import Rule
from hetrlhf.runs.manifest import require_text_reward

logger = logging.getLogger(__name__)

_FIRST_IDS = 16
_RENAME = "rename {} to annotator"


def reward_function(
    run: Run,
    *,
    member: str | None = None,
    alpha: float | Rule | None = None,
    pessimism: float | None = None,
    precision: Precision = "auto",
) -> "RewardFunction":
    """Any reward run as a callable for the `reward_funcs` of TRL's GRPO and RLOO trainers.

    It gives one `member`'s reward, or the members' aggregate at `alpha`. With neither, it scores by the
    dataset's `annotator` column, and otherwise for the population. Each reward is its lower limit at the
    level `pessimism`, so that texts unlike those judged lose; at 0 it is what `hetrlhf.score` gives.
    """
    if member is not None and alpha is not None:
        raise InputError("give a member or an alpha, not both")
    check_alpha_and_level(alpha, pessimism or None)
    require_text_reward(about_run(run), run)
    return RewardFunction(open_run(run, precision, cached=False), member, alpha, pessimism)


class RewardFunction:
    """Not an `nn.Module`, which TRL would take for a classifier."""

    def __init__(
        self, model: RewardModel, member: str | None, alpha: float | Rule | None, pessimism: float | None
    ) -> None:
        self.model, self.pessimism = model, pessimism
        self.member = None if member is None else model.member_index(member)
        self.aggregated = None if alpha is None else model.aggregated(alpha, pessimism=pessimism)
        # TRL logs a reward under this name.
        name = (member or "reward") if alpha is None else getattr(alpha, "__name__", f"alpha_{alpha}")
        self.__name__ = f"hetrlhf_{name}"
        self._warned = False

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        """A reward for each prompt and completion, which are text or lists of chat messages."""
        rows = [{"prompt": p, "response": c} for p, c in zip(prompts, completions, strict=True)]
        feedback = read_feedback(rows)
        representation = self.model.backbone.represent(feedback, logger.debug)  # or each step would warn
        items = torch.from_numpy(feedback.items[:, 0])
        if self.aggregated is not None:
            return self.aggregated(representation)[items].tolist()
        if self.member is None and "annotator" not in columns:
            lists = {name: own for name, own in columns.items() if isinstance(own, list)}
            spare = {name: frozenset(map(str, own[:_FIRST_IDS])) for name, own in lists.items()}
            require_findable_annotators(vars(self.model), replace(feedback, spare=spare), _RENAME)
        head, members = self.model.head, self._members(columns.get("annotator"))
        doubt = Doubt.of(head, representation, self.pessimism)
        return (head(representation, items, members) - doubt(items, members)).tolist()

    def _members(self, annotators: Sequence[Any] | None) -> torch.Tensor:
        if self.member is not None or annotators is None:
            return torch.tensor(POPULATION if self.member is None else self.member)
        names, known = [identifier(name) or "" for name in annotators], self.model.annotators
        require_exact_ids(filter(None, names), known)
        if not self._warned and (unseen := set(names) - known.keys() - {""}):
            logger.warning(
                f"Annotators unseen in training, such as {unseen.pop()!r}, get the population's reward."
            )
            self._warned = True
        return torch.tensor([known.get(name, POPULATION) for name in names])
