"""`hetrlhf.experiment`."""

import logging
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import jinja2
import xxhash

from hetrlhf.api.evaluate import evaluate
from hetrlhf.api.generate import generate
from hetrlhf.api.sampling_options import PolicyRun, open_policy
from hetrlhf.errors import InputError
from hetrlhf.experiments.plan import AccuracyPlan, OutputsPlan, read_plan
from hetrlhf.experiments.stages import BACKBONE, Fit, Runs, read_json
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST
from hetrlhf.files import atomic, write_json
from hetrlhf.models.members import EVERYONE
from hetrlhf.runs.manifest import FORMAT_VERSION

logger = logging.getLogger(__name__)

_POSTS_SHOWN = 5


def experiment(plan: str | Path, out: str | Path, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Train the runs of a plan such as `conf/paper/experiment1.yaml` into `out`, and report on them.

    Started again, it skips the finished runs and resumes an interrupted one. `changes` replace entries of
    the plan, by dotted name: `{"data": "votes.csv", "seeds": [0]}`. Returns what `results.json` holds.
    """
    planned = read_plan(plan, changes or {})
    runs = Runs(planned, Path(out))
    found = _accuracy(planned, runs) if isinstance(planned, AccuracyPlan) else _outputs(planned, runs)
    results = {"format_version": FORMAT_VERSION, "experiment": planned.experiment, "title": planned.title}
    write_json(runs.out / "results.json", results | found)
    return results | found


def _accuracy(plan: AccuracyPlan, runs: Runs) -> dict[str, Any]:
    """Experiment 1. A backbone's runs follow each other, so that its trunk stays in the cache."""
    fits: dict[str, dict[str, list[Fit]]] = {}
    for backbone, start in plan.backbones.items():
        common = runs.starting_from([backbone], start) | {"data.path": plan.data}
        fits[backbone] = {variant: [] for variant in plan.variants}
        for (variant, stage), seed in product(plan.variants.items(), plan.seeds):
            labels, settings = [backbone, variant, f"seed{seed}"], common | {"seed_everything": seed}
            fits[backbone][variant].append(runs.add(labels, plan.reward.under(stage), settings))
    runs.train()

    from hetrlhf.experiments.figure2 import draw, summarise

    summary = {
        backbone: summarise({name: [_held_out(fit, plan.split) for fit in each] for name, each in by.items()})
        for backbone, by in fits.items()
    }
    draw(summary, plan.title, f"{plan.split} accuracy", runs.out / "figure2.png")
    return {"split": plan.split, "seeds": plan.seeds, "backbones": summary}


def _held_out(fit: Fit, split: str) -> dict[str, Any]:
    if split not in (metrics := fit.metrics()):
        raise InputError(f"{fit.folder} was measured on no {split} rows; see the plan's `split`")
    return metrics[split]


def _outputs(plan: OutputsPlan, runs: Runs) -> dict[str, Any]:
    """Experiment 2. Every policy answers the same prompts, with the same random numbers."""
    start = runs.starting_from([], plan.backbone)
    reward = runs.add(["reward"], plan.reward, start | {"data.path": plan.data})
    common = start | {"data.path": plan.prompts, "model.reward.run": reward.folder}
    policies = {
        f"{alpha:g}": runs.add(
            [f"alpha_{alpha:g}"], plan.ppo, common | {"model.reward.alpha": alpha / plan.alpha_unit}
        )
        for alpha in plan.alphas
    }
    held_out = _test_prompts(plan.prompts)
    posts = plan.posts or held_out[:_POSTS_SHOWN]
    runs.train()

    measured = reward.metrics()
    results = {
        "axes": measured.get("test", measured.get("validation", {})).get("axes", {}),
        "posts": posts,
        "before": _likeliest(open_policy(start[BACKBONE], None, plan.backbone.tokenizer), posts, plan),
        "alphas": {
            alpha: _evaluated(fit, reward, held_out[: plan.judged], posts, plan)
            for alpha, fit in policies.items()
        },
    }
    loaders = [jinja2.PackageLoader(f"hetrlhf.{package}") for package in ("experiments", "analysis")]
    pages = jinja2.Environment(loader=jinja2.ChoiceLoader(loaders), autoescape=True)
    with atomic(runs.out / "outputs.html") as scratch:
        scratch.write_text(pages.get_template("outputs.html").render(results, title=plan.title), "utf-8")
    return results


def _test_prompts(source: str) -> list[str]:
    feedback = read_feedback(source, responses_only=True)
    prompts = [feedback.prompts[at] for at in dict.fromkeys(feedback.part(TEST).prompt.tolist())]
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if not texts or texts != prompts:
        raise InputError(f"{source}: the policies are judged on its test rows, which must be text prompts")
    return texts


def _evaluated(
    fit: Fit, reward: Fit, prompts: list[str], posts: list[str], plan: OutputsPlan
) -> dict[str, Any]:
    """A policy's gains and outputs. They are kept in its folder, for as long as the same is asked."""
    sizes: dict[str, Any] = {"samples": plan.samples, "max_new_tokens": plan.max_new_tokens}
    asked = xxhash.xxh3_64_hexdigest(repr((prompts, posts, sizes, reward.metrics())).encode())
    path = fit.folder / "judged.json"
    if not path.is_file() or read_json(path).get("asked") != asked:
        logger.info(f"Evaluating {fit.folder.name}")
        metrics = evaluate(fit.folder, [{"prompt": text} for text in prompts], reward=reward.folder, **sizes)
        found = {name: metrics[name] for name in ("prompts", "reference", "members")}
        found |= metrics["policies"][EVERYONE] | {"outputs": _likeliest(fit.folder, posts, plan)}
        write_json(path, {"asked": asked, "found": found})
    return read_json(path)["found"]


def _likeliest(policy: PolicyRun, posts: list[str], plan: OutputsPlan) -> list[str]:
    """Greedy responses, so that two outputs differ only because their policies do."""
    rows = [{"prompt": post} for post in posts]
    answered = generate(policy, rows, max_new_tokens=plan.max_new_tokens, temperature=0)
    return [row["response"] for row in answered]
