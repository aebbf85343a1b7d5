import json
import math
import os

import pytest
import torch
import transformers

import hetrlhf
from hetrlhf import InputError
from tests.tiny import fit, simulated_rows, write_rows

ROWS = simulated_rows()


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    data = write_rows(folder / "votes.jsonl", ROWS)
    return fit("shared", tiny_model(), data, folder / "run", model__estimator="plain").run_dir


def test_scores_are_the_head_on_stock_transformers_states_in_input_order(run, tmp_path):
    rows = ROWS[::-7]
    hetrlhf.score(run, rows, tmp_path / "out.jsonl")
    scored = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    stock = transformers.AutoModel.from_pretrained(run / "model/backbone")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model/backbone")
    heads = hetrlhf.load(run).head.own
    for row, scores in zip(rows, scored, strict=True):
        for side in ("chosen", "rejected"):
            ids = [*tokenizer(row["prompt"]).input_ids, *tokenizer(row[side]).input_ids[1:]]
            state = stock(torch.tensor([ids])).last_hidden_state[0, -1]
            expected = (state @ heads[int(row["annotator"][-3:])]).item() / math.sqrt(32)
            assert scores[f"{side}_reward"] == pytest.approx(expected, abs=1e-5)
        margin = scores["chosen_reward"] - scores["rejected_reward"]
        assert scores["probability"] == pytest.approx(1 / (1 + math.exp(-margin)))


def test_choice_b_is_the_chosen_one(run):
    row = ROWS[0]
    swapped = {"prompt": row["prompt"], "annotator": row["annotator"], "choice": "b"}
    swapped |= {"response_a": row["rejected"], "response_b": row["chosen"]}
    assert hetrlhf.score(run, [swapped])[0] == pytest.approx(hetrlhf.score(run, [row])[0], abs=1e-6)


def test_an_unseen_annotator_gets_the_population_and_is_counted(run):
    model = hetrlhf.load(run)
    rows = [{"prompt": "p", "response": "r", "annotator": name} for name in [*model.members, "stranger"]]
    *known, stranger = (row["reward"] for row in hetrlhf.score(model, rows))
    assert len(set(known)) == 4
    assert stranger == pytest.approx(sum(known) / 4, abs=1e-6)
    mixed = ROWS[:5] + [row | {"annotator": "stranger"} for row in ROWS[:3]] + [ROWS[0] | {"annotator": None}]
    assert hetrlhf.evaluate(model, mixed)["unseen_annotator_rows"] == 4


def test_known_people_are_never_taken_for_strangers(run):
    renamed = [{"worker_id" if name == "annotator" else name: row[name] for name in row} for row in ROWS]
    shouted = [row | {"annotator": row["annotator"].upper()} for row in ROWS]
    for command in (hetrlhf.score, hetrlhf.evaluate, hetrlhf.adapt):
        with pytest.raises(InputError, match="--columns annotator=worker_id"):
            command(run, renamed)
        with pytest.raises(InputError, match="knows the annotator 'simulated-000', and not 'SIMULATED-000'"):
            command(run, shouted)
    assert hetrlhf.score(run, renamed, columns={"annotator": "worker_id"}) == hetrlhf.score(run, ROWS)
    model = hetrlhf.load(run)
    for slip in (
        lambda: model.score("p", ["r"], "Simulated-001"),
        lambda: hetrlhf.ask(model, ROWS, "Simulated-001"),
        lambda: hetrlhf.reward_function(model)(["p"], ["r"], annotator=["Simulated-001"]),
    ):
        with pytest.raises(InputError, match="knows the annotator 'simulated-001'"):
            slip()


def test_records_that_were_trained_on_are_never_presented_as_held_out(run):
    fresh = [row | {"prompt": f"New {at}"} for at, row in enumerate(ROWS[:7])]
    disguised = [
        {"prompt": row["prompt"].upper() + " ", "annotator": row["annotator"], "choice": "b"}
        | {"response_a": row["rejected"], "response_b": row["chosen"]}
        for row in ROWS
    ]

    def described(rows, **options):
        metrics = hetrlhf.evaluate(run, rows, **options)
        return metrics["split"], metrics["records"], metrics["trained_records"]

    assert described([row | {"split": "test"} for row in disguised]) == ("train", 40, 40)
    assert described(ROWS + fresh) == ("held-out", 7, 0)
    assert described(ROWS + fresh, split="all") == ("all", 47, 40)
    newcomer = [row | {"annotator": "new"} for row in fresh]
    assert hetrlhf.evaluate(hetrlhf.adapt(run, newcomer), newcomer)["trained_records"] == 7


def test_evaluate_uses_the_test_rows_and_agrees_with_score(run):
    tested = [row | {"prompt": "Now " + row["prompt"]} for row in simulated_rows("test", seed=3)]
    metrics = hetrlhf.evaluate(run, ROWS[:9] + tested)
    probabilities = [row["probability"] for row in hetrlhf.score(run, tested)]
    assert (metrics["split"], metrics["records"]) == ("test", 40)
    assert metrics["accuracy"] == pytest.approx(sum(p > 0.5 for p in probabilities) / 40)
    assert metrics["log_loss"] == pytest.approx(-sum(map(math.log, probabilities)) / 40, rel=1e-5)


def test_the_input_is_never_the_output(run, tmp_path, monkeypatch):
    path = write_rows(tmp_path / "votes.jsonl", ROWS)
    monkeypatch.setenv("HOME", str(tmp_path))
    for data in (path, tmp_path, "~/votes.jsonl"):
        with pytest.raises(InputError, match="also the input"):
            hetrlhf.score(run, data, path)


def test_neither_a_pipe_nor_a_file_of_answers_is_replaced(run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="device or pipe"):
        hetrlhf.score(run, ROWS, tmp_path / "pipe")
    for _ in range(2):
        asked = hetrlhf.ask(run, ROWS, "dana", 1, out := tmp_path / "questions.jsonl")
    write_rows(out, [asked[0] | {"choice": "a"}])
    with pytest.raises(InputError, match="holds answers"):
        hetrlhf.ask(run, ROWS, "dana", 1, out)


def test_score_counts_cut_texts_and_reads_past_a_special_token(run, caplog):
    model = hetrlhf.load(run)
    texts = ["Go.", "Go.</s>", "Go.</s> Stay.", "#" * 2000]
    rows = hetrlhf.score(model, [{"prompt": "p", "response": text} for text in texts])
    assert len({round(row["reward"], 5) for row in rows}) == len(texts)
    assert "1 records have a text cut to 1,024 tokens" in caplog.text
