"""Building on a reward checkpoint, or on a table's own numbers."""

import json

import numpy as np
import pytest
import torch
import transformers
from scipy.special import log_expit

import hetrlhf
from hetrlhf import InputError
from hetrlhf.cli.main import main
from hetrlhf.modules import PooledReward, SharedReward
from tests import tiny

pytestmark = pytest.mark.short_chains

STILL = {"model__optimizer__learning_rate": 0, "model__optimizer__head_learning_rate": 0}
FAST = {"model__optimizer__learning_rate": 1e-2, "model__optimizer__head_learning_rate": 1}
MODULES = {"pooled": PooledReward, "shared": SharedReward}
WORDS = ["hike", "swim", "rest", "shop", "dine", "sail", "read", "ski"]


def text_pairs(count, seed=0):
    generator = np.random.default_rng(seed)
    return [
        {"prompt": f"Plan trip {seed}-{at}."}
        | {side: " ".join(generator.choice(WORDS, 4)) for side in ("response_a", "response_b")}
        for at in range(count)
    ]


@pytest.fixture(scope="module")
def checkpoint(tiny_model):
    return tiny_model(labels=1, pad_token_id=599)


def stock_margins(folder, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)

    def score(prompt, response):
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        return model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()

    return np.array([score(r["prompt"], r["response_a"]) - score(r["prompt"], r["response_b"]) for r in rows])


def labelled(rows, margins, **columns):
    return [
        row | {"choice": "a" if own > 0 else "b"} | columns for row, own in zip(rows, margins, strict=True)
    ]


@pytest.fixture(scope="module")
def judged(checkpoint):
    """Pairs that the checkpoint labelled, and its margins."""
    margins = stock_margins(checkpoint, rows := text_pairs(80))
    return labelled(rows, margins, annotator="ann"), margins


def split(rows, train=20):
    return [row | {"split": "train" if at < train else "test"} for at, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("pooled", {}),
        ("pooled", {"model__projection": 3, "model__bound": 0.1}),
        ("shared", {"model__estimator": "plain", "model__backbone__pooling": "mean"}),
    ],
)
def test_a_fit_starts_from_the_checkpoints_scores(config, settings, checkpoint, judged, tmp_path):
    rows, margins = judged
    result = tiny.fit(config, checkpoint, split(rows), tmp_path / "run", **STILL | settings)
    expected = -log_expit(abs(margins[20:])).mean()
    assert result.metrics["test"]["log_loss"] == pytest.approx(expected, abs=1e-5)
    assert hetrlhf.evaluate(tmp_path / "run", split(rows))["log_loss"] == pytest.approx(expected, abs=1e-5)


def test_an_exported_reward_reads_as_its_run_did(tiny_model, checkpoint, tmp_path):
    rows = split(tiny.simulated_rows(None))
    rows += [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows[20:]]
    for name, start in (("plain", tiny_model()), ("continued", checkpoint)):
        first = tiny.fit("pooled", start, rows, tmp_path / name, **FAST)
        exported = hetrlhf.export(first.run_dir, first.run_dir / "export")
        again = tiny.fit("pooled", exported, rows, tmp_path / name / "again", **STILL)
        own = first.metrics["test"]["log_loss"]
        assert abs(own - np.log(2)) > 1e-3
        assert again.metrics["test"]["log_loss"] == pytest.approx(own, abs=1e-5)
        names = {}
        card = (exported / "README.md").read_text().split("```")[1].removeprefix("python")
        exec(card.replace('folder = "."', f"folder = {str(exported)!r}"), names)
        for row in (rows[0], rows[-1]):
            ours = first.model.score(row["prompt"], [row["chosen"]]).item()
            assert names["reward"](row["prompt"], row["chosen"]) == pytest.approx(ours, abs=1e-4)


@pytest.mark.parametrize(("config", "validation"), [("pooled", 20), ("pooled", 0), ("shared", 20)])
def test_a_fit_falls_back_to_the_checkpoint_that_tuning_spoils(
    config, validation, checkpoint, judged, tmp_path
):
    rows = split(judged[0], 20)
    rows[20 : 20 + validation] = [row | {"split": "validation"} for row in rows[20 : 20 + validation]]
    result = tiny.fit(config, checkpoint, rows, tmp_path, **FAST | {"model__optimizer__learning_rate": 0.3})
    assert result.metrics["layers"]["kept"] == "untuned"
    assert result.metrics["test"]["accuracy"] >= (1 if config == "pooled" else 0.85)
    restored = MODULES[config].load_from_checkpoint(tmp_path / "checkpoints" / "last.ckpt")
    for model in (tmp_path, restored.reward_model):
        assert hetrlhf.evaluate(model, rows)["log_loss"] == pytest.approx(
            result.metrics["test"]["log_loss"], 1e-3
        )


def test_tuning_is_kept_where_it_helps(checkpoint, tmp_path):
    rows = text_pairs(100)
    rows = labelled(rows, [row["response_a"][-3:] > row["response_b"][-3:] for row in rows])
    settings = FAST | {"trainer__max_epochs": 2, "data__validation_share": 0.3}
    assert tiny.fit("pooled", checkpoint, rows, tmp_path, **settings).metrics["layers"]["kept"] == "tuned"


def test_a_run_that_fell_back_resumes_from_its_tuned_weights(checkpoint, judged, tmp_path):
    def weights(name, epochs, resume=False):
        run = tmp_path / name
        result = tiny.fit(
            "pooled", checkpoint, split(judged[0]), run, resume, trainer__max_epochs=epochs, **FAST
        )
        assert result.metrics["layers"]["kept"] == "untuned"
        return torch.load(run / "checkpoints" / "last.ckpt")["state_dict"]

    first = weights("parts", 1)
    resumed, whole = weights("parts", 2, resume=True), weights("whole", 2)
    torch.testing.assert_close(resumed, whole)
    assert not any(torch.equal(first[name], whole[name]) for name in whole if "backbone" in name)


def test_with_few_labels_compare_falls_back_to_the_checkpoint(checkpoint, judged):
    rows, margins = judged
    existing = hetrlhf.compare(rows[:15], checkpoint)["models"]
    assert existing["existing"]["accuracy"] == 1
    assert existing["existing"]["log_loss"] == pytest.approx(-log_expit(abs(margins[:15])).mean(), abs=1e-5)
    assert existing["pooled"]["accuracy"] > 0.8


def test_a_checkpoint_serves_wherever_a_run_does(checkpoint, judged, tiny_model, tmp_path):
    rows, margins = judged
    scores = hetrlhf.score(checkpoint, rows)
    found = [row["chosen_reward"] - row["rejected_reward"] for row in scores]
    assert found == pytest.approx(abs(margins), abs=1e-4)
    assert hetrlhf.evaluate(checkpoint, rows)["accuracy"] == 1

    contrary = labelled(rows, -margins, annotator="bo")
    hetrlhf.adapt(checkpoint, rows[:40] + contrary[:40], tmp_path / "adapted")
    again = hetrlhf.score(tmp_path / "adapted", [row | {"annotator": None} for row in rows])
    for field in ("chosen_reward", "rejected_reward"):
        assert [row[field] for row in again] == pytest.approx([row[field] for row in scores], abs=1e-4)
    assert hetrlhf.evaluate(tmp_path / "adapted", contrary)["accuracy"] > 0.7
    assert len(hetrlhf.score(tmp_path / "adapted", rows[:2], alpha=-1, interval=0.9)) == 2

    assert len({row["prompt"] for row in hetrlhf.ask(checkpoint, rows, "cy", 10)}) == 10

    language, prompts = tiny_model(language_head=True), [{"prompt": f"Plan trip {at}."} for at in range(6)]
    plain, best = (
        hetrlhf.generate(language, prompts, max_new_tokens=4, **given)
        for given in ({}, {"reward": checkpoint})
    )
    rewards = [sum(row["reward"] for row in hetrlhf.score(checkpoint, own)) for own in (plain, best)]
    assert rewards[1] > rewards[0]
    settings = {
        "model__reward__run": checkpoint,
        "model__rollout__max_new_tokens": 4,
        "trainer__max_steps": 1,
    }
    assert tiny.fit("ppo", language, prompts, tmp_path / "ppo", **settings).metrics["steps"] == 1


def scored_pairs(count, people, seed=0):
    """Texts say nothing. Even people want a high `help`, and odd ones a low price, in other units."""
    generator, rows = np.random.default_rng(seed), []
    for at, row in enumerate(text_pairs(count, seed)):
        (help_a, help_b), (price_a, price_b) = generator.normal(size=(2, 2))
        margin = price_b - price_a if at % people % 2 else help_a - help_b
        row |= {
            "help_a": help_a,
            "help_b": help_b,
            "price_a": 5e4 + 1e3 * price_a,
            "price_b": 5e4 + 1e3 * price_b,
        }
        row |= {f"noise_{side}": generator.normal(size=3).tolist() for side in "ab"}
        rows += labelled([row], [margin], annotator=f"p{at % people}")
    return rows


def test_with_no_backbone_the_report_says_which_score_each_cluster_follows(tmp_path, monkeypatch):
    monkeypatch.setattr("hetrlhf.runtime.pretrained.load_pretrained", None)
    data, out = tiny.write_rows(tmp_path / "rows.jsonl", scored_pairs(300, 10)), tmp_path / "out"
    assert main(["compare", str(data), "--backbone=none", "--features=help,price,noise", f"--out={out}"]) == 0
    results = json.loads((out / "results.json").read_text())
    helped, thrifty = (results["annotator_clusters"][name] for name in ("p0", "p1"))
    assert results["clusters"] == 2 and list(results["scores"]) == ["help", "price"]
    assert results["scores"]["help"]["clusters"][helped] == 1
    assert results["scores"]["price"]["clusters"][thrifty] == 0
    assert f"Cluster {thrifty} chooses the lower 'price' 100% of the time." in results["verdict"]
    assert 'id="scores"' in (out / "report.html").read_text()
    new = scored_pairs(200, 10, seed=1)
    assert hetrlhf.evaluate(out / "best", new)["accuracy"] > 0.9

    model, row = hetrlhf.load(out / "best"), new[0]
    features = {name: [row[f"{name}_a"], row[f"{name}_b"]] for name in ("help", "price", "noise")}
    both = model.score(row["prompt"], [row["response_a"], row["response_b"]], "p0", features).tolist()
    [scored] = hetrlhf.score(out / "best", new[:1])
    assert [scored["chosen_reward"], scored["rejected_reward"]] == pytest.approx(sorted(both)[::-1], abs=1e-5)
    asked = hetrlhf.ask(out / "best", new, "dana", 12)
    answers = labelled(asked, [row["price_b"] - row["price_a"] for row in asked])
    theirs = [row | {"annotator": "dana"} for row in new[1::2]]
    assert hetrlhf.evaluate(hetrlhf.adapt(out / "best", answers), theirs)["accuracy"] > 0.85

    with pytest.raises(InputError, match="the feature 'help' needs a column 'help_a'"):
        hetrlhf.score(out / "best", text_pairs(2))
    with pytest.raises(InputError, match="row 1: 'noise_a' has 2 numbers"):
        hetrlhf.score(out / "best", [row | {"noise_a": [1, 2]}])
    with pytest.raises(InputError, match="which a sample does not have"):
        hetrlhf.generate("no/such-model", new, reward=out / "best")


@pytest.mark.parametrize("backbone", ["none", "trained"])
def test_a_fit_finds_the_column_that_matters(backbone, tiny_model, tmp_path):
    """Both responses are one text, and one row has a wild value."""
    rows = [row | {"response_b": row["response_a"]} for row in scored_pairs(300, 1)]
    rows[0] |= {"help_a": -1e9, "choice": "b"}
    name, rows = tiny_model() if backbone == "trained" else backbone, split(rows, 200)
    result = tiny.fit("pooled", name, rows, tmp_path, data__features=["price", "help", "noise"])
    assert result.metrics["dropped"] == 0 and result.metrics["test"]["accuracy"] > 0.9
    assert hetrlhf.evaluate(tmp_path, rows)["log_loss"] == pytest.approx(
        result.metrics["test"]["log_loss"], 1e-4
    )
    restored = PooledReward.load_from_checkpoint(tmp_path / "checkpoints" / "last.ckpt").reward_model
    torch.testing.assert_close(*(hetrlhf.score(model, rows[:3]) for model in (restored, tmp_path)))


def test_no_backbone_needs_features():
    with pytest.raises(InputError, match="--features NAME"):
        hetrlhf.compare(scored_pairs(4, 2), "none")
