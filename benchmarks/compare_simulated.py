"""`compare` and `ask` on simulated annotators, whose truth is known.

python benchmarks/compare_simulated.py {false_alarms,groups,ask}
"""

import argparse
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from populations import Population, population
from scipy.special import expit
from sklearn.metrics import adjusted_rand_score

from hetrlhf.analysis.study import run_study
from hetrlhf.analysis.validation import cross_validate
from hetrlhf.analysis.verdict import decide
from hetrlhf.models.bayesian import fit_bayesian_head
from hetrlhf.models.bayesian.laplace import MemberLikelihoods
from hetrlhf.models.bayesian.pairs import Pairs
from hetrlhf.models.head import POPULATION
from hetrlhf.models.questions import candidate_pairs, choose_questions


def false_alarms() -> None:
    findings: Counter[tuple[bool, str]] = Counter()
    for seed in range(40):
        simulated = population(seed, groups=1, uneven=(uneven := seed % 2 == 1))
        held = cross_validate(simulated.representation, simulated.feedback, complete=False)
        verdict = decide(held, simulated.feedback)
        findings[uneven, verdict.finding] += 1
        print(f"seed {seed}, uneven noise {uneven}: {verdict.finding}, p = {verdict.p:.3f}", flush=True)
    print(f"false alarms: {findings[False, 'disagree'] + findings[True, 'disagree']} of 40")
    print(f"called noisy: {findings[True, 'noisy']} of 20 uneven, {findings[False, 'noisy']} of 20 even")


def groups() -> None:
    right, indices = 0, []
    for seed in range(10):
        simulated = population(seed, groups=(planted := 2 + (seed + 2) % 4))
        study = run_study(simulated.representation, simulated.feedback)
        indices.append(0 if study.cluster is None else adjusted_rand_score(simulated.group, study.cluster))
        right += study.verdict.clusters == planted
        print(f"planted {planted}, found {study.verdict.clusters}, index {indices[-1]:.3f}", flush=True)
    print(
        f"right count in {right} of 10; adjusted Rand index {np.mean(indices):.3f}, least {min(indices):.3f}"
    )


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
    basis, prior = (
        head.basis(simulated.representation),
        (head.means[POPULATION], head.covariances[POPULATION]),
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
        return MemberLikelihoods(basis, pairs, len(who)).posterior(*prior)

    def accuracy(asked: torch.Tensor) -> float:
        rewards = posterior(asked, torch.arange(people))[0] @ basis.T
        first = rewards[:, candidates[:, 0]] > rewards[:, candidates[:, 1]]
        return float(chances.where(first, 1 - chances).mean())

    at_once = choose_questions(basis, candidates, *prior, most)[0].expand(people, -1)
    in_rounds = at_once[:, :5]
    while in_rounds.shape[1] < most:
        following = []
        for person, belief in enumerate(zip(*posterior(in_rounds, torch.arange(people)), strict=True)):
            unasked = torch.arange(len(candidates))[
                ~torch.isin(torch.arange(len(candidates)), in_rounds[person])
            ]
            following.append(unasked[choose_questions(basis, candidates[unasked], *belief, 5)[0]])
        in_rounds = torch.cat([in_rounds, torch.stack(following)], dim=1)
    at_random = torch.from_numpy(generator.integers(len(candidates), size=(people, most)))
    ways = {"random": at_random, "`ask`, all at once": at_once, "`ask`, 5 at a time": in_rounds}
    return {way: [accuracy(asked[:, :budget]) for budget in budgets] for way, asked in ways.items()}


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (false_alarms, groups, ask)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    benchmarks[parser.parse_args().benchmark]()
