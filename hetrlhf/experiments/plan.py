"""What an experiment's YAML file may say."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hetrlhf.api.arguments import flattened, shipped_config
from hetrlhf.api.sampling_options import check_sampling
from hetrlhf.errors import InputError


@dataclass
class Stage:
    """One `hetrlhf fit`: a config, and options over it."""

    config: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def under(self, other: "Stage") -> "Stage":
        """This stage, with what `other` says instead."""
        return Stage(other.config or self.config, flattened(self.settings) | flattened(other.settings))


@dataclass
class Start:
    """The model that an experiment starts from: `name`, after its `sft` stage if there is one."""

    name: str = MISSING
    sft: Stage | None = None
    tokenizer: str | None = None


@dataclass
class Plan:
    """
    Args:
        experiment: 1 or 2.
        title: heads the figure or the table.
        data: the feedback that the rewards learn from.
        reward: how they learn.
        configs: stacked on every run's own config.
        settings: options for every run.
        in_process: train in this process, on one device, and so import the libraries once. Otherwise each
            run has a process of its own, which may use several devices.
    """

    experiment: int = MISSING
    title: str = MISSING
    data: str = MISSING
    reward: Stage = MISSING
    configs: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    in_process: bool = False


@dataclass
class AccuracyPlan(Plan):
    """Experiment 1: every variant on every backbone with every seed, each tested against the first variant.

    Args:
        variants: what each changes of `reward`.
        split: the held-out rows whose accuracy is reported: validation or test.
    """

    backbones: dict[str, Start] = MISSING
    variants: dict[str, Stage] = MISSING
    seeds: list[int] = MISSING
    split: str = "validation"

    def __post_init__(self) -> None:
        if not self.backbones or not self.variants:
            raise InputError("it needs at least one backbone and one variant")
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise InputError(f"seeds must be one or more different numbers, not {self.seeds}")
        if self.split not in ("validation", "test"):
            raise InputError(f"split is validation or test, not {self.split!r}")


@dataclass
class OutputsPlan(Plan):
    """Experiment 2: a reward for each rated axis, and a policy for each alpha.

    Args:
        prompts: PPO learns on this table's train rows, and its test rows judge the policies.
        alpha_unit: the rating points that count as 1 in the aggregate, so that alphas suit any scale.
        judged: so many of the first test prompts give each axis's gain, with `samples` responses each.
        posts: the prompts of the table of outputs; by default, the first five test prompts.
    """

    backbone: Start = MISSING
    ppo: Stage = MISSING
    prompts: str = MISSING
    alphas: list[float] = MISSING
    alpha_unit: float = 1.0
    judged: int = 256
    samples: int = 4
    max_new_tokens: int = 50
    posts: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.alphas or not all(size > 0 for size in (self.alpha_unit, self.judged)):
            raise InputError("it needs at least one alpha, and alpha_unit and judged must be positive")
        check_sampling(self.samples, self.max_new_tokens, None, 0)


_PLANS: dict[int, type[Plan]] = {1: AccuracyPlan, 2: OutputsPlan}


def read_plan(path: str | Path, changes: Mapping[str, Any]) -> AccuracyPlan | OutputsPlan:
    """`changes` are by dotted name: `{"seeds": [0], "reward.settings.trainer.max_steps": 10}`."""
    source = shipped_config(path)
    try:
        written = OmegaConf.load(source)
        for name, value in changes.items():
            if re.fullmatch(r"backbone(s\..+)?\.name", name) and name[:-4] + "tokenizer" not in changes:
                OmegaConf.update(written, name[:-4] + "tokenizer", None)  # it was the other model's
            OmegaConf.update(written, name, str(value) if isinstance(value, Path) else value)
        if (kind := _PLANS.get(OmegaConf.select(written, "experiment"))) is None:
            raise InputError(
                "it needs `experiment: 1` or `experiment: 2`; other configs are for `hetrlhf fit`"
            )
        plan = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(kind), written))
    except (OmegaConfBaseException, yaml.YAMLError, InputError, UnicodeError, TypeError) as error:
        raise InputError(f"{path}: {' '.join(str(error).partition('full_key')[0].split())}") from None
    assert isinstance(plan, AccuracyPlan | OutputsPlan)
    return plan
