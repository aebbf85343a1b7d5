"""The kinds of head that a run folder may name. A folder picks from this list and never names a class."""

from typing import Any

from hetrlhf.models.axes_head import AxesHead
from hetrlhf.models.bayesian import BayesianHead
from hetrlhf.models.clustering import ClusteredHead
from hetrlhf.models.head import Head
from hetrlhf.models.linear_head import LinearHead

HEADS: dict[str, type[Head]] = {
    head.kind: head for head in (AxesHead, BayesianHead, ClusteredHead, LinearHead)
}


def build_head(kind: str, settings: dict[str, Any]) -> Head:
    """An unfitted head of the right shape to take saved weights."""
    if kind not in HEADS:
        raise ValueError(f"its head is of the unknown kind {kind!r}")
    if kind == ClusteredHead.kind:
        settings = settings | {"source": build_head(**settings["source"])}
    return HEADS[kind](**settings)
