"""What is timed. `OUT` stands for a fresh path. benchmarks/serving.py times `serve`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from inputs import Inputs

OUT = "{out}"
USUAL = 2000
SMALL, TENFOLD = USUAL // 4, USUAL * 10
CROWD = 50_000


@dataclass(frozen=True)
class Sides:
    ours: list[Any]
    """A command line, or the name of a function in `stages.py` and its arguments."""
    peer: list[Any] | None = None
    """The name of a function in `peers.py` and its arguments."""
    again: bool = False
    """Time ours a second time, with the cache that the first left."""
    fails: bool = False
    """Ours is a mistake, which the command should name."""


@dataclass(frozen=True)
class Job:
    sides: Callable[[Inputs, int], Sides]
    sizes: tuple[int, ...]
    """In rows."""


def _table(inputs: Inputs, shape: str, rows: int, annotators: int, who: str = "a") -> str:
    if shape == "tldr":
        return inputs.real_tldr(rows, annotators)
    return inputs.comparisons(shape, rows, annotators, who)


def score(
    backbone: str,
    shape: str,
    inputs: Inputs,
    rows: int,
    *,
    annotators: int = 20,
    precision: str = "fp32",
    command: str = "score",
    options: tuple[str, ...] = (),
    peer: bool = True,
) -> Sides:
    data = _table(inputs, shape, rows, annotators)
    ours = [command, inputs.run(backbone, annotators), data, "--out", OUT, "--precision", precision, *options]
    if backbone == "minilm":  # a frozen encoder reads the response alone, so its peer does too
        return Sides(ours, ["embeddings", inputs.backbone(backbone), data, False])
    return Sides(ours, ["transformers_scores", inputs.backbone(backbone), data, precision] if peer else None)


def fit(backbone: str, shape: str, inputs: Inputs, rows: int, *, config: str = "pooled") -> Sides:
    data, name = _table(inputs, shape, rows, 20), inputs.backbone(backbone)
    return Sides(_fit(f"reward/{config}", name, data), ["transformers_training", name, data])


def _fit(config: str, backbone: str, data: str) -> list[str]:
    options = [f"--model.backbone.name={backbone}", f"--data.path={data}", "--data.validation_share=0"]
    return ["fit", f"--config=conf/{config}.yaml", *options, f"--run_dir={OUT}"]


def compare(backbone: str, shape: str, inputs: Inputs, rows: int, *, labels: int = 40) -> Sides:
    data, name = _table(inputs, shape, rows, rows // labels), inputs.backbone(backbone)
    peer = ["regressions", name, data, backbone != "minilm", 5]
    return Sides(["compare", data, "--backbone", name, "--out", OUT], peer if shape != "crowd" else None)


def adapt(backbone: str, inputs: Inputs, rows: int, *, annotators: int = 20) -> Sides:
    data = _table(inputs, "usual", rows, rows // 20, "new")
    peer = ["regressions", inputs.backbone(backbone), data, True, 0]
    return Sides(["adapt", inputs.run(backbone, annotators), data, "--out", OUT], peer)


def ask(backbone: str, inputs: Inputs, rows: int) -> Sides:
    data = _table(inputs, "usual", rows, 20)
    ours = ["ask", inputs.run(backbone, 20), data, "--annotator", "new", "--out", OUT]
    return Sides(ours, ["embeddings", inputs.backbone(backbone), data])


def profile(inputs: Inputs, rows: int) -> Sides:
    data, name = _table(inputs, "usual", rows, 1, "new"), inputs.backbone("tiny-llama")
    ours = ["adapt", inputs.run("tiny-llama", 20), data, "--profile", OUT]
    return Sides(ours, ["regressions", name, data, True, 0])


def forget(inputs: Inputs, annotators: int) -> Sides:
    ours = ["forget", inputs.run("tiny-llama", annotators), "--annotator", "a0", "--out", OUT]
    return Sides(ours, ["transformers_copy", inputs.backbone("tiny-llama"), OUT])


def compare_ratings(inputs: Inputs, rows: int) -> Sides:
    """Its baseline is `size-compare`, on as many comparisons."""
    return Sides(["compare", inputs.ratings(rows), "--backbone", inputs.backbone("tiny-llama"), "--out", OUT])


def sample_and_judge(command: str, inputs: Inputs, rows: int) -> Sides:
    """Best-of-4, or who gains from a policy on 4 samples. The baseline is `size-generate`."""
    data, name = _table(inputs, "usual", rows, 20), inputs.backbone("tiny-llama")
    options = ["--reward", inputs.run("tiny-llama", 20), "--max_new_tokens=16", "--precision=fp32"]
    if command == "generate":
        return Sides([command, name, data, *options, "--best_of=4", "--out", OUT])
    return Sides([command, inputs.policy_run("tiny-llama"), data, *options, "--split=all", "--out", OUT])


def fit_policy(config: str, inputs: Inputs, rows: int) -> Sides:
    """benchmarks/policy_speed.py times these against TRL; here it is their growth."""
    options = [f"--model.reward.run={inputs.run('tiny-llama', 20)}"] if config in ("ppo", "personal") else []
    options += ["--model.reward.alpha=-2"] if config == "ppo" else []
    data = _table(inputs, "usual", rows, 20)
    return Sides([*_fit(f"policy/{config}", inputs.backbone("tiny-llama"), data), *options])


def generate(inputs: Inputs, rows: int) -> Sides:
    data, name = _table(inputs, "usual", rows, 20), inputs.backbone("tiny-llama")
    ours = ["generate", name, data, "--max_new_tokens=16", "--precision=fp32", "--out", OUT]
    return Sides(ours, ["transformers_samples", name, data, 16])


def export(inputs: Inputs, _rows: int) -> Sides:
    ours = ["export", inputs.pooled_run("pythia"), "--out", OUT]
    return Sides(ours, ["transformers_copy", inputs.backbone("pythia"), OUT])


def experiment(inputs: Inputs, rows: int) -> Sides:
    """Six fits and the figure. Its baseline is six times a `fit` command."""
    changes = {"data": _table(inputs, "usual", rows, 5), "seeds": [0], "split": "validation"}
    changes["backbones.pythia-70m.name"] = inputs.backbone("tiny-llama")
    options = [f"--set={name}={value}" for name, value in changes.items()]
    return Sides(["experiment", "conf/paper/experiment1_small.yaml", *options, "--out", OUT])


def pool(inputs: Inputs, rows: int, *, peer: str = "pandas_pool") -> Sides:
    data = inputs.opinions(rows)
    return Sides(["pool", data, "--alpha", "0", "--out", OUT], [peer, data, OUT])


def read(inputs: Inputs, rows: int) -> Sides:
    data, name = inputs.openai_records(rows), inputs.backbone("smollm2")
    return Sides(["read_and_pack", name, data], ["datasets_map", name, data, OUT], again=True)


def peak(backbone: str, inputs: Inputs, rows: int) -> Sides:
    return Sides(["share_of_peak", inputs.backbone(backbone), inputs.real_tldr(rows, 20), OUT])


def typed(*words: str, fails: bool = False) -> Job:
    return Job(lambda *_: Sides(list(words), fails=fails), (0,))


_BOTH = (SMALL, TENFOLD)
JOBS = {
    "start-help": typed("--help"),
    "start-mistyped": typed("scroe", fails=True),
    "start-score-help": typed("score", "--help"),
    "start-fit-help": typed("fit", "--help"),
    "start-missing-file": typed("pool", "absent.csv", "--alpha", "0", "--out", OUT, fails=True),
    # Each command, on a model so small that the time is our own code's.
    "size-fit": Job(partial(fit, "tiny-llama", "usual", config="shared"), _BOTH),
    "size-score": Job(partial(score, "tiny-llama", "usual"), _BOTH),
    "size-evaluate": Job(partial(score, "tiny-llama", "usual", command="evaluate"), _BOTH),
    "size-compare": Job(partial(compare, "tiny-llama", "usual"), _BOTH),
    "size-adapt": Job(partial(adapt, "tiny-llama"), _BOTH),
    "size-ask": Job(partial(ask, "tiny-llama"), _BOTH),
    "size-generate": Job(generate, _BOTH),
    "size-export": Job(export, (1,)),
    "size-experiment": Job(experiment, _BOTH),
    **{
        f"size-{config}": Job(partial(fit_policy, config), _BOTH)
        for config in ("sft", "dpo", "cluster_dpo", "pop_dpo", "ppo")
    },
    "size-pool": Job(pool, (400_000, 4_000_000)),
    "size-pool-costs": Job(partial(pool, peer="pandas_pool_and_costs"), (400_000, 4_000_000)),
    "size-forget": Job(forget, (20, CROWD)),
    "size-profile": Job(profile, (20, 200)),
    "size-ratings": Job(compare_ratings, _BOTH),
    "size-personal": Job(partial(fit_policy, "personal"), _BOTH),
    "size-best-of": Job(partial(sample_and_judge, "generate"), _BOTH),
    "size-evaluate-policy": Job(partial(sample_and_judge, "evaluate"), _BOTH),
    "size-read": Job(read, (9_000, 180_000)),
    # Each shape, on a model large enough for its passes to be the cost.
    "score-tldr": Job(partial(score, "pythia", "tldr"), (120,)),
    "score-tldr-bf16": Job(partial(score, "small-qwen3", "tldr", precision="bf16"), (120,)),
    "score-long": Job(partial(score, "pythia", "long"), (32,)),
    "score-chat": Job(partial(score, "small-qwen3", "chat"), (100,)),
    "score-wide": Job(partial(score, "tiny-llama", "wide"), (2000,)),
    "score-encoder": Job(partial(score, "minilm", "usual"), (1500,)),
    "fit-long": Job(partial(fit, "small-qwen3", "long"), (48,)),
    "fit-chat": Job(partial(fit, "small-qwen3", "chat"), (96,)),
    "fit-wide": Job(partial(fit, "tiny-llama", "wide"), (2000,)),
    "fit-encoder": Job(partial(fit, "minilm", "usual"), (240,)),
    "compare-encoder": Job(partial(compare, "minilm", "usual"), (USUAL, TENFOLD)),
    "compare-causal": Job(partial(compare, "pythia", "usual"), (USUAL,)),
    "adapt-causal": Job(partial(adapt, "pythia"), (SMALL,)),
    "ask-causal": Job(partial(ask, "pythia"), (SMALL,)),
    "peak-135m": Job(partial(peak, "smollm2"), (674,)),
    "peak-800m": Job(partial(peak, "wide-llama"), (674,)),
    # Many annotators.
    "annotators-1": Job(partial(score, "small-qwen3", "usual", annotators=1, peer=False), (1000,)),
    "annotators-1000": Job(partial(score, "small-qwen3", "usual", annotators=1000, peer=False), (1000,)),
    "crowd-score": Job(partial(score, "tiny-llama", "crowd", annotators=CROWD, peer=False), (2 * CROWD,)),
    "crowd-alpha": Job(
        partial(score, "tiny-llama", "crowd", annotators=CROWD, options=("--alpha=-2",), peer=False),
        (2 * CROWD,),
    ),
    "crowd-evaluate": Job(
        partial(score, "tiny-llama", "crowd", annotators=CROWD, command="evaluate", peer=False), (2 * CROWD,)
    ),
    "crowd-adapt": Job(partial(adapt, "tiny-llama", annotators=CROWD), (SMALL,)),
    "crowd-compare": Job(partial(compare, "tiny-llama", "crowd", labels=2), (2 * CROWD,)),
}
