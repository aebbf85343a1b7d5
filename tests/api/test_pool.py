import json
import math
import subprocess
import sys
import tracemalloc

import mpmath
import numpy as np
import pytest

import hetrlhf
from hetrlhf.cli.main import main
from hetrlhf.feedback.pooled import pooled_opinions
from hetrlhf.feedback.read import read_feedback
from tests import exact


def table(*opinions):
    """Rows from (prompt, annotator, {response: probability})."""
    return [
        {"prompt": prompt, "response": response, "annotator": annotator, "probability": probability}
        for prompt, annotator, opinion in opinions
        for response, probability in opinion.items()
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


SECTION_5 = table(*[("q", name, {"a": p, "b": 1 - p}) for name, p in (("x", 0.2), ("y", 0.2), ("z", 0.6))])


def test_shuffled_rows_with_skipped_prompts_match_the_definition():
    generator = np.random.default_rng(0)
    truth = {}
    for prompt in range(30):
        annotators = generator.choice(8, generator.integers(2, 5), replace=False)
        truth[f"p{prompt}"] = (
            annotators,
            generator.dirichlet(np.ones(generator.integers(2, 5)), len(annotators)),
        )
    rows = table(
        *[
            (prompt, f"a{annotator}", {f"r{k}": p for k, p in enumerate(opinion)})
            for prompt, (annotators, profile) in truth.items()
            for annotator, opinion in zip(annotators, profile, strict=True)
        ]
    )
    generator.shuffle(rows)
    pooled = hetrlhf.pool(rows, -2)
    assert [row["prompt"] for row in pooled.rows] == list(dict.fromkeys(row["prompt"] for row in rows))
    assert pooled.notes == ()
    for row in pooled.rows:
        annotators, profile = truth[row["prompt"]]
        with mpmath.workdps(40):
            pool = {f"r{k}": float(p) for k, p in enumerate(exact.pool(profile, -2))}
            costs = {f"a{a}": float(c) for a, c in zip(annotators, exact.costs(profile, -2), strict=True)}
        assert dict(zip(row["responses"], row["pooled"], strict=True)) == pytest.approx(pool, rel=1e-9)
        assert row["costs"] == pytest.approx(costs, rel=1e-9)


def test_percentages_rounding_and_omitted_answers():
    rows = table(
        ("q", "x", {"a": 33, "b": 33, "c": 33}),
        ("q", "y", {"a": "50%", "c": "50%"}),
        ("alone", "x", {"a": 1}),
    )
    pooled = hetrlhf.pool(rows, 1)
    assert pooled.rows[0]["pooled"] == pytest.approx([1 / 3, 1 / 3, 1 / 3])
    assert pooled.rows[1] == {"prompt": "alone", "responses": ["a"], "pooled": [1], "costs": {"x": 0}}
    assert [note.split()[:3] for note in pooled.notes] == [
        ["1", "opinions", "were"],
        ["1", "opinions", "leave"],
        ["2", "opinions", "have"],
    ]


@pytest.mark.parametrize("alpha", [-math.inf, -3, 0, 0.5, 1, math.inf])
def test_people_who_agree_pool_to_their_belief_whatever_each_was_shown(alpha):
    generator = np.random.default_rng(0)
    belief = generator.dirichlet(np.ones(12))
    shown = [generator.choice(12, generator.integers(1, 5), replace=False) for _ in range(40)]
    rows = table(
        *[
            ("q", f"a{who}", {f"r{k}": belief[k] / belief[own].sum() for k in own})
            for who, own in enumerate(shown)
        ]
    )
    _, row, _ = hetrlhf.pool([*table(("p", "x", {"a": 1})), *rows, *table(("r", "x", {"a": 1}))], alpha).rows
    expected = {f"r{k}": share for k, share in enumerate(belief)}
    assert dict(zip(row["responses"], row["pooled"], strict=True)) == pytest.approx(expected, rel=1e-8)
    records = pooled_opinions(feedback := read_feedback(rows), alpha, 0)
    trained = {
        feedback.responses[item]: p for item, p in zip(records.items[0], records.values[0], strict=True)
    }
    assert trained == pytest.approx(expected, rel=1e-8)


def test_an_unlisted_response_is_no_veto_and_a_zero_is():
    many = table(*[("q", f"a{who}", {"a": 0.9, "b": 0.1}) for who in range(99)])
    unlisted = hetrlhf.pool(many + table(("q", "z", {"b": 1})), 0)
    assert unlisted.rows[0]["pooled"] == pytest.approx([0.9, 0.1])
    assert (
        set(unlisted.rows[0]["costs"].values()) == {None} and "100 opinions have a null" in unlisted.notes[1]
    )
    vetoed = hetrlhf.pool(many + table(("q", "z", {"a": 0, "b": 1}), ("q", "y", {"b": 0.5, "c": 0.5})), 0)
    assert vetoed.rows[0]["pooled"][0] == 0 and min(vetoed.rows[0]["pooled"][1:]) > 0.4


def test_alpha_acts_among_those_who_list_a_response():
    rows = table(("q", "x", {"a": 0.2, "b": 0.8}), ("q", "y", {"a": 0.6, "b": 0.4}), ("q", "z", {"c": 1}))
    # x and y are two thirds of the annotators, and the least that they give is 0.2 and 0.4.
    least = np.array([0.2 * 2 / 3, 0.4 * 2 / 3, 1 / 3])
    assert hetrlhf.pool(rows, -math.inf).rows[0]["pooled"] == pytest.approx(least / least.sum())
    costs = [*map(float, exact.costs(np.array([[0.2, 0.8], [0.6, 0.4]]), -1)), 0]
    assert hetrlhf.pool(rows, -1).rows[0]["costs"] == pytest.approx(dict(zip("xyz", costs, strict=True)))


@pytest.mark.parametrize("overlap", [0, 1])
def test_memory_follows_the_rows_when_everyone_backs_other_responses(overlap):
    people = 4000
    rows = table(
        *[("q", f"a{n}", {f"r{n + k}": 1 / (1 + overlap) for k in range(1 + overlap)}) for n in range(people)]
    )
    hetrlhf.pool(rows[:4], 1)  # imports
    tracemalloc.start()
    pooled = hetrlhf.pool(rows, 1).rows[0]["pooled"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pooled == pytest.approx([1 / (people + overlap)] * (people + overlap))
    assert peak < people**2  # an eighth of one members x answers table


def test_the_command_at_infinite_alpha_gives_its_reason_and_stays_light(tmp_path):
    arguments = [
        "pool",
        write(tmp_path / "in.jsonl", SECTION_5),
        "--alpha",
        "-inf",
        "--out",
        str(tmp_path / "out"),
    ]
    code = f"import sys; from hetrlhf.cli.main import main; main({arguments}); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    row = json.loads((tmp_path / "out").read_text())
    assert row["pooled"] == pytest.approx([1 / 3, 2 / 3]) and row["costs"] is None
    assert "no cost, at infinite alpha" in printed
    assert {"torch", "lightning", "transformers", "cvxpy"} & set(printed.split()) == {"torch"}


def test_costs_beyond_floats_come_with_their_logs():
    pooled = hetrlhf.pool(SECTION_5, -5000)
    with mpmath.workdps(3000):
        *_, cost = exact.costs(np.array([[0.2, 0.8], [0.2, 0.8], [0.6, 0.4]]), -5000)
    assert pooled.rows[0]["costs"]["z"] == math.inf and "log_costs" in pooled.notes[0]
    assert pooled.rows[0]["log_costs"]["z"] == pytest.approx(float(mpmath.log(cost)))


@pytest.mark.parametrize(
    ("rows", "alpha", "parts"),
    [
        (table(("r", "x", {"a": 0.5, "b": 0.3})), "1", ["row 7", "'x'", "'r'", "sums to 0.8"]),
        (table(("r", "x", {"a": 1.5, "b": -0.5})), "1", ["row 7", "negative"]),
        (table(("r", "x", {"a": 1, "b": 0}), ("r", "y", {"a": 0, "b": 1})), "0", ["row 7", "'r' is vetoed"]),
        ([{**row, "split": "test"} for row in SECTION_5[:2]], "1", ["row 7", "more than one split"]),
        ([], "nan", ["NaN"]),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(rows, alpha, parts, tmp_path, capsys):
    data = write(tmp_path / "in.jsonl", [{"split": "train"} | row for row in SECTION_5 + rows])
    assert main(["pool", data, "--alpha", alpha, "--out", str(tmp_path / "out")]) == 2
    message = capsys.readouterr().err
    assert all(part in message for part in parts) and not (tmp_path / "out").exists()
