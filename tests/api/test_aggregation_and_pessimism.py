import json
import math
from functools import partial

import numpy as np
import pytest
import torch

import hetrlhf
from hetrlhf import InputError
from hetrlhf.cli.main import main
from tests.tiny import fit, simulated_rows, write_rows

ROWS = simulated_rows(annotators=3, labels=1200, clusters=1, rank=2, prompts=200)
TEXTS = sorted({(row["prompt"], row[side]) for row in ROWS for side in ("chosen", "rejected")})[:23]
CANDIDATES = [{"prompt": prompt, "response": response} for prompt, response in TEXTS]  # one set is short
FIRST = "simulated-000"


@pytest.fixture(scope="module", params=["plain", "bayesian"])
def run(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("aggregated")
    data = write_rows(folder / "votes.jsonl", ROWS)
    settings = {"model__estimator": request.param, "model__backbone__frozen": 1}
    return fit("shared", tiny_model(), data, folder / "run", **settings).run_dir


@pytest.fixture(scope="module")
def model(run):
    return hetrlhf.load(run)


def member_rewards(model, rows):
    """[rows, members], through plain `score`."""
    scored = [hetrlhf.score(model, [row | {"annotator": name} for row in rows]) for name in model.members]
    return np.array([[row["reward"] for row in own] for own in scored]).T


def gain(rewards, probabilities):
    """A policy's mean gain over a uniform choice among CANDIDATES."""
    prompts = [row["prompt"] for row in CANDIDATES]
    uniform = np.array([1 / prompts.count(prompt) for prompt in prompts])
    return (np.array(probabilities) - uniform) @ rewards / len(set(prompts))


def test_score_alpha_aggregates_members_less_their_mean_training_reward(run, model, tmp_path, capsys):
    trained = [
        {"prompt": row["prompt"], "response": row[side]} for row in ROWS for side in ("chosen", "rejected")
    ]
    anchored = member_rewards(model, CANDIDATES) - member_rewards(model, trained).mean(0)
    data = write_rows(tmp_path / "in.jsonl", CANDIDATES)
    options = ["--alpha", "-inf", "--pessimism", "0", "--interval", "--out", str(tmp_path / "o")]
    assert main(["score", str(run), str(data), *options]) == 0
    assert "population" not in capsys.readouterr().err
    worst = [json.loads(line) for line in (tmp_path / "o").read_text().splitlines()]
    np.testing.assert_allclose([row["reward"] for row in worst], anchored.min(1), atol=1e-3)
    assert all(row["reward_interval"][0] < row["reward"] < row["reward_interval"][1] for row in worst)
    (alone,) = hetrlhf.score(model, CANDIDATES[3:4], alpha=2, pessimism=0)
    assert alone["reward"] == pytest.approx(math.log(np.exp(2 * anchored[3]).mean()) / 2, abs=1e-3)


@pytest.mark.parametrize("alpha", [None, -1])
def test_a_comparison_has_the_rewards_and_intervals_of_its_two_responses(model, alpha):
    row = ROWS[0]
    (pair,) = hetrlhf.score(model, [row], alpha=alpha, interval=0.9)
    for side in ("chosen", "rejected"):
        single = {"prompt": row["prompt"], "response": row[side], "annotator": row["annotator"]}
        narrow, wide = (
            hetrlhf.score(model, [single], alpha=alpha, interval=level)[0] for level in (0.9, 0.99)
        )
        assert pair[f"{side}_reward"] == pytest.approx(narrow["reward"], abs=1e-3)
        assert pair[f"{side}_interval"] == pytest.approx(narrow["reward_interval"], abs=1e-3)
        assert np.diff(wide["reward_interval"]) > np.diff(narrow["reward_interval"])
    assert (pair["probability"] > 0.5) == (pair["chosen_reward"] > pair["rejected_reward"])


def test_a_stored_run_marks_down_what_nobody_judged_wherever_it_is_optimised(run, model):
    prompt, strange = TEXTS[0][0], ["lorem ipsum " * 40, "No."]
    texts = [*strange, *(response for asked, response in TEXTS if asked == prompt)]
    rows = [{"prompt": prompt, "response": text} for text in texts]
    for rewards in (
        [row["reward"] for row in hetrlhf.score(run, rows, alpha=-math.inf)],
        hetrlhf.reward_function(model, member=FIRST)([prompt] * len(texts), texts),
        model.objective(0).score_candidates(prompt, texts).tolist(),
    ):
        assert max(rewards[:2]) < min(rewards[2:])
    widths = [np.ptp(row["reward_interval"]) for row in hetrlhf.score(model, rows, interval=0.9)]
    assert min(widths[:2]) > 2 * max(widths[2:])


def test_candidates_are_anchored_on_their_own_mean(model):
    rewards = model.score_members("p", ["one", "two"])
    half_gap = (rewards[0] - rewards[1]) / 2
    found = model.aggregated(-math.inf, pessimism=0).score_candidates("p", ["one", "two"])
    torch.testing.assert_close(found, torch.stack([half_gap.min(), -half_gap.max()]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["calibrated", "likelihood_ratio"])
def test_a_personal_policy_keeps_its_promise_and_beats_greedy_in_the_worst_case(model, kind):
    confidence = hetrlhf.confidence_set(model, FIRST, kind=kind, data=None if kind == "calibrated" else ROWS)
    found = hetrlhf.pessimistic_policy(model, CANDIDATES, confidence=confidence)
    rewards = member_rewards(model, CANDIDATES)[:, 0]
    assert sum(found.probabilities) == pytest.approx(6)
    assert 0 < found.value < gain(rewards, found.probabilities)
    greedy = hetrlhf.pessimistic_policy(model, CANDIDATES, confidence=confidence, policy=np.exp(5 * rewards))
    assert greedy.value < found.value


@pytest.mark.parametrize("beta", [0, 0.2])
def test_an_aggregated_policy_keeps_its_promise(model, beta):
    found = hetrlhf.pessimistic_policy(model, CANDIDATES, alpha=0, beta=beta)
    assert 0 < found.value < gain(member_rewards(model, CANDIDATES).mean(1), found.probabilities)


def test_the_papers_radius_is_too_wide_to_leave_the_reference(model):
    confidence = hetrlhf.confidence_set(model, FIRST, bound=1e4, kind="paper", data=ROWS, max_reward=3)
    assert hetrlhf.pessimistic_policy(model, CANDIDATES, confidence=confidence).value == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: hetrlhf.confidence_set(model), "name one of the run's 3 members"),
        (lambda model: hetrlhf.confidence_set(model, FIRST, kind="likelihood_ratio"), "training feedback"),
        (lambda model: hetrlhf.confidence_set(model, FIRST, kind="paper", data=ROWS), "max_reward"),
        (lambda model: hetrlhf.pessimistic_policy(model, CANDIDATES, FIRST, alpha=0), "only one"),
        (lambda model: hetrlhf.pessimistic_policy(model, CANDIDATES, FIRST, reference=[1]), "each of the 23"),
        (lambda _: hetrlhf.score("no such run", CANDIDATES, alpha=math.nan), "NaN"),
        (lambda _: hetrlhf.score("no such run", CANDIDATES, pessimism=0.9), "is for an alpha"),
        (lambda _: hetrlhf.score("no such run", CANDIDATES, alpha=0, pessimism=-1), "between 0 and 1"),
        (lambda _: hetrlhf.score("no such run", CANDIDATES, interval=95), "between 0 and 1"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


def test_an_axis_counts_alike_in_any_units(tiny_model, tmp_path):
    def fitted(name, length_unit, odd_unit):
        sizes = np.array([len(row["response"]) for row in CANDIDATES])
        lengths = (sizes - sizes.min()) / np.ptp(sizes)
        rows = [
            row | {"length": length_unit * length, "odd": odd_unit * (at % 2), "split": "train"}
            for at, (row, length) in enumerate(zip(CANDIDATES, lengths.tolist(), strict=True))
        ]
        return fit("axes", tiny_model(), rows, tmp_path / name, model__backbone__frozen=1).run_dir

    # Both tables' ranges have a geometric mean of 10.
    even, uneven = hetrlhf.load(fitted("even", 10, 10)), hetrlhf.load(fitted("uneven", 100, 1))
    texts = [row["response"] for row in CANDIDATES]
    axes = even.score_members("p", texts)
    close = partial(torch.testing.assert_close, atol=2e-3, rtol=1e-3)
    close(uneven.score_members("p", texts), axes * torch.tensor([10, 0.1]))
    close(uneven.score("p", texts), axes.mean(1))
    close(uneven.aggregated(-math.inf, pessimism=0).score("p", texts), (axes - even.anchors()).amin(1))
    close(uneven.aggregated(0, anchored=False, pessimism=0).score("p", texts), axes @ torch.tensor([5, 0.05]))
    close(uneven.objective(0).score("p", texts), 10 * even.objective(0).score("p", texts))
    close(*(own.objective(None, -1, 0.6).score_candidates("p", texts) for own in (even, uneven)))
    favourite = (axes @ torch.ones(2)).argmax() == torch.arange(len(texts))
    rows = [{"prompt": "p", "response": text} for text in texts]
    values = [
        hetrlhf.pessimistic_policy(own, rows, alpha=-1, policy=favourite).value for own in (even, uneven)
    ]
    assert values[0] == pytest.approx(values[1], rel=1e-2) and values[0] != 0
