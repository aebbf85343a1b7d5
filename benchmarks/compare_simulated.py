"""`compare` and `ask` on simulated annotators, whose truth is known.

python benchmarks/compare_simulated.py {groups,coverage,ask}
"""

import argparse
from dataclasses import replace

import numpy as np
import torch
from populations import Population, population
from scipy.special import expit
from sklearn.metrics import adjusted_rand_score

from hetrlhf.analysis.study import run_study
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.pairs import Pairs
from hetrlhf.models.reward.questions import candidate_pairs, choose_questions


def groups() -> None:
    right, indices = 0, []
    for seed in range(10):
        simulated = population(seed, groups=(planted := 2 + (seed + 2) % 4))
        study = run_study(simulated.representation, simulated.feedback)
        indices.append(
            adjusted_rand_score(simulated.group, study.clustering.cluster) if study.clustering else 0
        )
        right += study.verdict.clusters == planted
        print(f"planted {planted}, found {study.verdict.clusters}, index {indices[-1]:.3f}", flush=True)
    print(
        f"right count in {right} of 10; adjusted Rand index {np.mean(indices):.3f}, least {min(indices):.3f}"
    )


def coverage() -> None:
    """How often a reward's 95% interval holds the truth, both measured from the mean training reward."""
    worlds = {
        "one taste": {"groups": 1},
        "3 groups, texts judged once or twice": {"groups": 3},
        "3 groups, 160 texts": {"groups": 3, "prompts": 40},
        "8 groups": {"groups": 8},
        "independent in all 16 directions": {"groups": 40},
    }
    print("| 40 annotators | 15 labels each | 30 | 50 |")
    for name, settings in worlds.items():
        shares = [
            np.mean(
                [
                    _covered(population(seed, annotators=40, labels=labels, **settings))
                    for seed in range(10, 16)
                ]
            )
            for labels in (15, 30, 50)
        ]
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


def _covered(simulated: Population) -> float:
    texts, head = simulated.representation, fit_bayesian_head(simulated.representation, simulated.feedback)
    error = head.all_members(texts) - texts.features @ torch.from_numpy(simulated.heads).float().T
    error -= error[simulated.feedback.items.ravel()].mean(0)
    variance = head.reward_variance(texts, torch.arange(len(texts))[:, None], torch.arange(error.shape[1]))
    return float((error.abs() < 1.96 * variance.sqrt()).float().mean())


def ask() -> None:
    """100 annotators train the head; 200 more answer questions and are scored against their true heads."""
    budgets = (5, 10, 12, 14, 16, 20)
    print("| heads | responses a prompt | questions |", " | ".join(map(str, budgets)), "|")
    for count, responses in ((300, 4), (300, 16), (4, 4)):
        results = [
            _answers(
                population(seed, count, annotators=300, prompts=2000 // responses, responses=responses),
                budgets,
            )
            for seed in range(2)
        ]
        for way in results[0]:
            cells = " | ".join(f"{cell:.1%}" for cell in np.mean([result[way] for result in results], axis=0))
            print(
                f"| {'independent' if count == 300 else f'{count} groups'} | {responses} | {way} | {cells} |"
            )


def _answers(simulated: Population, budgets: tuple[int, ...]) -> dict[str, list[float]]:
    feedback, generator = simulated.feedback, np.random.default_rng(0)
    known = replace(feedback.select(feedback.annotator < 100), annotators=feedback.annotators[:100])
    head = fit_bayesian_head(simulated.representation, known)
    scorer, basis, prior = (
        head.scorer(simulated.representation),
        head.basis(simulated.representation),
        head.prior(),
    )
    candidates = torch.from_numpy(candidate_pairs(replace(feedback, kind="demonstrations")))
    truth = simulated.representation.features.double().numpy() @ simulated.heads[100:].T
    chances = torch.from_numpy(expit(truth[candidates[:, 0]] - truth[candidates[:, 1]])).T.float()
    wins = (torch.from_numpy(generator.random(chances.shape)) < chances).float()
    people, most = len(chances), max(budgets)

    def posterior(asked: torch.Tensor, who: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        member = torch.arange(len(who)).repeat_interleave(asked.shape[1])
        asked = asked.flatten()
        pairs = Pairs(candidates[asked], wins[who[member], asked], member, torch.ones(len(asked)))
        means = scorer.mode(prior[0].expand(len(who), -1), pairs, prior)
        return means, (scorer.hessians(means, pairs) + prior[1].inverse()).inverse()

    def accuracy(asked: torch.Tensor) -> float:
        rewards = posterior(asked, torch.arange(people))[0] @ basis.T
        first = rewards[:, candidates[:, 0]] > rewards[:, candidates[:, 1]]
        return float(chances.where(first, 1 - chances).mean())

    at_once = choose_questions(basis, candidates, basis @ prior[0], prior[1], most)[0].expand(people, -1)
    in_rounds = at_once[:, :5]
    while in_rounds.shape[1] < most:
        following = []
        for person, (mean, covariance) in enumerate(
            zip(*posterior(in_rounds, torch.arange(people)), strict=True)
        ):
            unasked = torch.arange(len(candidates))[
                ~torch.isin(torch.arange(len(candidates)), in_rounds[person])
            ]
            following.append(
                unasked[choose_questions(basis, candidates[unasked], basis @ mean, covariance, 5)[0]]
            )
        in_rounds = torch.cat([in_rounds, torch.stack(following)], dim=1)
    at_random = torch.from_numpy(generator.integers(len(candidates), size=(people, most)))
    ways = {"random": at_random, "`ask`, all at once": at_once, "`ask`, 5 at a time": in_rounds}
    return {way: [accuracy(asked[:, :budget]) for budget in budgets] for way, asked in ways.items()}


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (groups, coverage, ask)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    benchmarks[parser.parse_args().benchmark]()
