"""How often `compare`'s finding is wrong, where the truth is known or the data is the same.

python benchmarks/verdicts NAME [--data FOLDER] [--first N] [--count N]
"""

import argparse
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from worlds import LANGUAGES, OneTaste, camps, rated_camps

from hetrlhf.analysis.verdict import examine
from hetrlhf.api.encoders import QUICK_BACKBONE, STRONG_BACKBONE, default_backbone
from hetrlhf.api.training_rows import read_preferences
from hetrlhf.feedback.read import read_feedback
from hetrlhf.feedback.records import TEST, Feedback, group_indices
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.config import DEPTHS

Case = tuple[str, Feedback, int]  # a row of the results, a table, and compare's seed
_PAIRS_A_PERSON = 40


def one_taste(seeds: range, _data: Path, kinds: tuple[str, ...] = OneTaste.KINDS) -> Iterator[Case]:
    for seed in seeds:
        for at, kind in enumerate(kinds):
            world = OneTaste(100 * seed + at, many_prompts=seed % 2 == 1, uneven=seed % 4 > 1)
            yield kind, read_preferences(getattr(world, kind)(), None, "compare"), seed


def two_camps(seeds: range, _data: Path) -> Iterator[Case]:
    for seed in seeds:
        for language in LANGUAGES:
            for by in ("response", "prompt"):
                yield f"{language}, by {by}", read_feedback(camps(seed, language, by == "prompt")), seed
        yield "2 dissenters in 40", read_feedback(camps(seed, "English", False, 40, 2)), seed


def camps_of_raters(seeds: range, _data: Path) -> Iterator[Case]:
    for seed in seeds:
        for name, lone in (("two responses a prompt", False), ("one response a prompt", True)):
            yield name, read_feedback(rated_camps(seed, lone)), seed


def shuffled(seeds: range, data: Path) -> Iterator[Case]:
    """Real labels, dealt anew among the people who saw the same texts."""
    for seed in seeds:
        generator = np.random.default_rng(seed)
        for path in [*sorted(data.glob("comparisons/*.gz")), *sorted(data.glob("ratings/*.jsonl*"))]:
            table = read_feedback(path)
            table = table.select(table.split != TEST).compact()
            if path.match("comparisons/polis*"):
                table = _votes_behind(table)
            # Hardly two people saw the same pair of Remesh or TL;DR texts, but a prompt's texts were common.
            table = _dealt(table, table.items[:, 0] if table.kind == "ratings" else table.prompt, generator)
            if table.kind == "ratings":
                table = _as_pairs(table, generator)
            yield f"{path.parent.name}/{path.name.split('.')[0]}", table, seed


def same_data(seeds: range, data: Path) -> Iterator[Case]:
    for seed in seeds:
        for path in sorted(data.glob("comparisons/*.gz")):
            yield path.name.split(".")[0], read_preferences(path, None, "compare"), seed


def real_minority(seeds: range, data: Path) -> Iterator[Case]:
    """225 voters from one end of the main divide, made alike by a shuffle, and 9 from the other."""
    for path in data.glob("ratings/polis_farmland*"):
        votes = read_feedback(path)
        matrix = np.zeros((len(votes.annotators), len(votes.responses)))
        matrix[votes.annotator, votes.items[:, 0]] = 2 * votes.values[:, 0] - 1
        order = np.linalg.svd(matrix - matrix.mean(0), full_matrices=False).U[:, 0].argsort()
        order = (
            order
            if np.median(matrix[order[:9]] @ matrix.mean(0)) > np.median(matrix[order[-9:]] @ matrix.mean(0))
            else order[::-1]
        )
        kept, generator = (
            votes.select(np.isin(votes.annotator, [*order[:225], *order[-9:]])),
            np.random.default_rng(0),
        )
        pile = np.where(np.isin(kept.annotator, order[-9:]), -1 - kept.annotator, kept.items[:, 0])
        table = _as_pairs(_dealt(kept, pile, generator), generator)
        yield from (("9 voters in 234", table, seed) for seed in seeds)


def _dealt(table: Feedback, pile: np.ndarray, generator: np.random.Generator) -> Feedback:
    """With the ids shuffled within each `pile` [records]."""
    annotator = table.annotator.copy()
    for records in group_indices(pile):
        annotator[records] = generator.permutation(annotator[records])
    return replace(table, annotator=annotator)


def _votes_behind(pairs: Feedback) -> Feedback:
    """Polis pairs were made of an agreed and a disagreed statement."""
    votes = np.column_stack([pairs.annotator.repeat(2), pairs.items.ravel(), np.tile([1, 0], len(pairs))])
    who, item, vote = np.unique(votes, axis=0).T
    every = pairs.select(np.zeros(len(who), int))
    return replace(every, kind="ratings", annotator=who, items=item[:, None], values=vote[:, None] * 1.0)


def _as_pairs(ratings: Feedback, generator: np.random.Generator) -> Feedback:
    """Pairs of one person's unequally rated texts, under one prompt that stands for the whole task."""
    rows = []
    for own in group_indices(ratings.annotator):
        drawn = np.unique(generator.choice(own, (8 * _PAIRS_A_PERSON, 2)), axis=0)
        better = drawn[ratings.values[drawn[:, 0], -1] > ratings.values[drawn[:, 1], -1]]
        for pair in generator.permutation(better)[:_PAIRS_A_PERSON]:
            chosen, rejected = (ratings.responses[item] for item in ratings.items[pair, 0])
            who = str(ratings.annotator[own[0]])
            rows.append(
                {"prompt": ratings.prompts[0], "chosen": chosen, "rejected": rejected, "annotator": who}
            )
    return read_preferences(rows, None, "compare")


@functools.cache
def _encoder(name: str, quick: bool) -> Backbone:
    name = QUICK_BACKBONE if quick and name == STRONG_BACKBONE else name
    return Backbone(BackboneConfig(name, frozen=1, depths=1 if quick else DEPTHS))


def main() -> None:
    benchmarks = {
        "one_taste": (one_taste, 25),
        "raters": (functools.partial(one_taste, kinds=OneTaste.RATINGS), 12),
        "rated_camps": (camps_of_raters, 5),
        "camps": (two_camps, 10),
        "shuffled": (shuffled, 2),
        "seeds": (same_data, 5),
        "minority": (real_minority, 5),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[3] / "shared/data")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, help="of seeds")
    parser.add_argument("--quick", action="store_true", help="read only a MiniLM's top layer")
    arguments = parser.parse_args()
    cases, count = benchmarks[arguments.benchmark]
    seeds = range(arguments.first, arguments.first + (arguments.count or count))
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for name, table, seed in cases(seeds, arguments.data):
        representation = _encoder(default_backbone(table), arguments.quick).represent(table, lambda _: None)
        # The other models fill compare's table, and play no part in its finding.
        verdict, _ = examine(representation, table.pairs(), seed, models=("noise",))
        found[name][verdict.finding] += 1
        print(f"{name}, seed {seed}: {verdict.finding} ({verdict.doubt}), p = {verdict.p}", flush=True)
    for name, findings in found.items():
        print(f"| {name} | {', '.join(f'{count} {finding}' for finding, count in findings.most_common())} |")
    if not found:
        print(f"Skipped: {arguments.data} holds no feedback.")


if __name__ == "__main__":
    main()
