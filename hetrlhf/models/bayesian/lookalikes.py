"""How people with given attributes tend to differ from the rest. Nothing here is about any one person."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hetrlhf.feedback.io import cells
from hetrlhf.models.storable import Storable

Described = Mapping[str, Sequence[str | None]]
"""By attribute, each person's value."""

FEWEST_PEOPLE = 5
"""A value that fewer have is neither used nor kept."""
_MOST_NUMBERS = 8  # more are cut into quartiles
_PRIOR_SHARE = 0.5  # of the people's variance, for the effect of one value
_CLEAR_SCORE = 2.5  # standard errors


class Lookalikes(Storable):
    """
    Args:
        groups: for each attribute that helps, its `values`, or the `edges` between ranges of its numbers.
    """

    kind = "lookalikes"
    shifts: Tensor  # [all attributes' groups, columns]

    def __init__(self, groups: dict[str, dict[str, list[Any]]]) -> None:
        super().__init__()
        self.groups = groups
        self.register_buffer("shifts", torch.zeros(0))

    @classmethod
    def fit(cls, people: Described, deviations: Tensor, variances: Tensor, spread: Tensor) -> Self:
        """From each person's posterior means and variances [people, columns], under a prior N(0, `spread`).

        Each column takes attributes one at a time, while they make a person's labels clearly likelier when
        the shift comes from the other people alone.
        """
        groups = {name: _groups_of(values) for name, values in people.items()}
        places = {name: _places(groups[name], values) for name, values in people.items()}
        shifts = {name: torch.zeros(_count(own) + 1, len(spread)) for name, own in groups.items()}
        # The log likelihood of a shift b in a person's prior mean is about pull * b - precision * b^2 / 2.
        pulls, precisions = deviations / spread, ((1 - variances / spread) / spread).clamp(min=0)
        for column, (pull, precision) in enumerate(zip(pulls.T, precisions.T, strict=True)):
            left = set(people)
            while left:
                tried = {
                    name: _tried(places[name], len(shifts[name]), pull, precision, spread[column])
                    for name in sorted(left)
                }
                score, shift = tried[best := max(tried, key=lambda name: tried[name][0])]
                if score < _CLEAR_SCORE:
                    break
                shifts[best][:, column], pull = shift, pull - precision * shift[places[best]]
                left.remove(best)
        used = [name for name in people if shifts[name].any()]
        table = torch.cat([deviations[:0], *(shifts[name][:-1] for name in used)])
        return cls({name: groups[name] for name in used}).replaced(shifts=table)

    def forward(self, people: Described) -> Tensor:
        """[people, columns]. An attribute that is missing, or a value that is new, shifts nothing."""
        found = torch.zeros(len(next(iter(people.values()))), self.shifts.shape[1])
        tables = self.shifts.split(list(map(_count, self.groups.values())))
        for (name, groups), table in zip(self.groups.items(), tables, strict=True):
            if name in people:
                found += torch.nn.functional.pad(table, (0, 0, 0, 1))[_places(groups, people[name])]
        return found


def _tried(
    place: Tensor, groups: int, pull: Tensor, precision: Tensor, spread: Tensor
) -> tuple[float, Tensor]:
    """The gain of leaving each person out, in standard errors; and each group's shift, 0 for the last."""
    known = (place.bincount(minlength=groups) >= FEWEST_PEOPLE) & (torch.arange(groups) < groups - 1)
    sums, weights = (
        place.bincount(pull, groups),
        place.bincount(precision, groups) + 1 / (_PRIOR_SHARE * spread),
    )
    held = known[place] * (sums[place] - pull) / (weights[place] - precision)
    gains = held * (pull - precision * held / 2)
    return float(gains.sum() / (gains - gains.mean()).norm().clamp(min=1e-9)), (
        known * sums / weights
    ).float()


def _groups_of(values: Sequence[str | None]) -> dict[str, list[Any]]:
    counts, numbers = Counter(filter(None, values)), _numbers(values)
    if len(counts) > _MOST_NUMBERS and np.isfinite(numbers).sum() > 0.9 * counts.total():
        return {"edges": np.unique(np.nanquantile(numbers, [0.25, 0.5, 0.75])).tolist()}
    return {"values": sorted(value for value, count in counts.items() if count >= FEWEST_PEOPLE)}


def _count(groups: Mapping[str, list[Any]]) -> int:
    return len(groups["edges"]) + 1 if "edges" in groups else len(groups["values"])


def _places(groups: Mapping[str, list[Any]], values: Sequence[str | None]) -> Tensor:
    """Each person's group, or the count of groups: [people]."""
    if "edges" in groups:
        numbers = _numbers(values)
        return torch.tensor(
            np.where(np.isnan(numbers), _count(groups), np.searchsorted(groups["edges"], numbers))
        )
    place = {value: at for at, value in enumerate(groups["values"])}
    return torch.tensor([place.get(value, len(place)) for value in values])


def _numbers(values: Sequence[str | None]) -> np.ndarray:
    return np.array(list(map(cells.number_or_nan, values)))
