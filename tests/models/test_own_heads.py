"""The peers, and heads as users write them, on planted truth."""

import functools
import json
import sys

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

import hetrlhf
from hetrlhf import InputError
from hetrlhf.cli.main import main
from hetrlhf.data import FeedbackDataModule
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import BackboneConfig
from hetrlhf.models.basis_head import BasisHead
from hetrlhf.models.descent import seeded
from hetrlhf.models.head import Head, with_population
from hetrlhf.models.likelihood import Likelihood
from hetrlhf.models.linear_head import LinearHead
from hetrlhf.models.peers import PAL, VPL, LoRe
from hetrlhf.models.reward import RewardModel
from hetrlhf.models.reward.newcomers import with_newcomers
from hetrlhf.models.reward.uncertainty import member_ellipsoid, on_common_features, reward_intervals
from hetrlhf.modules import RewardModule
from tests.planted import model_of, planted, representation_of
from tests.populations import population
from tests.tiny import fit, simulated_rows, train, write_rows

pytestmark = pytest.mark.short_chains(fold=60)

ROWS = simulated_rows(annotators=8, labels=40, clusters=2, rank=2, noise=0.2, prompts=6)


class Doubled(LinearHead):
    """Linear in truth, but by a `forward` of its own, so that the general code can be checked exactly."""

    def forward(self, representation, item, member):
        return 2 * super().forward(representation, item, member)


class PrefersShort(LinearHead):
    def forward(self, representation, item, member):
        return super().forward(representation, item, member) - 100 * representation.length[item]


class CountsResponses(LoRe):
    max_steps = 2

    def loss(self, representation, feedback, member):
        self.pairs = len(feedback.pairs())
        return super().loss(representation, feedback, member)


class Drifts(LinearHead):
    """Every step moves it towards the truth by the learning rate, and after the 150th past it."""

    def loss(self, representation, feedback, member):
        return -self.own.sum().expand(len(member))


class Mine(BasisHead):
    def __init__(self, width, members):
        super().__init__()
        self.own = torch.nn.Parameter(torch.zeros(members, width))

    def basis(self, representation):
        return representation.features

    def weights(self):
        return with_population(self.own)


@pytest.mark.parametrize("peer", [LoRe, PAL, VPL])
def test_a_peer_learns_two_camps_and_places_a_newcomer(peer):
    simulated, representation = population(clusters=2, annotators=20, labels=60, noise=0.3)
    feedback, truth = simulated.feedback, simulated.true_rewards(simulated.feedback.responses)
    known, new = (feedback.select(own) for own in (feedback.annotator < 18, feedback.annotator >= 18))
    items, known = representation[known.mentioned_items()], known.compact()
    with seeded(0):
        head = peer(representation.features.shape[1], 18).fit(items, known, torch.from_numpy(known.annotator))
    model = with_newcomers(model_of(head, items, known), representation[new.mentioned_items()], new.compact())
    scores = model.head.all_members(representation).detach()
    assert np.corrcoef(scores.T, truth.T).diagonal(20).min() > 0.75
    torch.testing.assert_close(scores[:, :18], head.all_members(representation).detach())
    anchored = model.head.anchored_rewards(representation).detach()[known.items.ravel()]
    assert (anchored.mean(0).abs() < 0.15 * anchored.std(0)).all()


def test_a_head_with_its_own_forward_gets_what_the_same_linear_head_does():
    _, representation, feedback = planted(3, 150, 4)
    plain = LinearHead(4, 3).fit(representation, feedback, torch.from_numpy(feedback.annotator))
    (doubled := Doubled(4, 3)).own.data = plain.own.data / 2
    models = [model_of(head, representation, feedback) for head in (plain, doubled)]
    some, item, member = representation[:12], torch.arange(12), torch.arange(12) % 3

    def results(model):
        objective = model.objective(None, -1, pessimism=0.9)
        measured, sets = objective.measure(some), [member_ellipsoid(model.head, own, 0.9) for own in range(3)]
        features, sets = on_common_features(model.head, some, [0, 1, 2], sets)
        return (
            model.aggregated(-1)(some).detach(),
            reward_intervals(model.head, some, item, member),
            objective.of_policy(measured),
            objective.of_candidates(measured),
            sets[1].lowest(features).float(),
        )

    torch.testing.assert_close(*map(results, models), atol=0.03, rtol=0.02)


def test_policies_follow_an_overridden_forward(tiny_model, tmp_path):
    language = tiny_model(language_head=True)
    settings = {"model__head": PrefersShort, "model__backbone__frozen": 1, "data__validation_share": 0}
    tied = [{"prompt": "p", "chosen": "ab", "rejected": "cd", "annotator": who} for who in "xy"]
    run = fit("shared", language, tied, tmp_path / "reward", **settings).run_dir
    prompts = [{"prompt": f"Trip {at}"} for at in range(8)]
    best, plain = (
        hetrlhf.generate(language, prompts, max_new_tokens=4, **own)
        for own in ({"reward": run, "alpha": 0}, {})
    )
    assert sum(len(row["response"]) for row in best) < 0.8 * sum(len(row["response"]) for row in plain)
    ppo = {"model__reward__run": run, "model__reward__member": "x", "model__rollout__max_new_tokens": 4}
    rows = [row | {"split": split} for row in prompts for split in ("train", "validation")]
    assert fit("ppo", language, rows, tmp_path / "policy", **ppo).metrics["validation"]["score"] < -100


def test_a_module_of_ones_own_trains_its_head_on_a_frozen_backbone(tiny_model):
    class Module(RewardModule):
        def start(self, backbone, training):
            return RewardModel.personal(backbone, Mine(backbone.width, 8), training.annotators)

    train(module := Module(BackboneConfig(tiny_model("bert"), 1)), FeedbackDataModule(ROWS))
    assert hetrlhf.evaluate(module.reward_model, ROWS)["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("config", "frozen", "head"),
    [("shared", 0.5, VPL), ("clustered", 1, PAL), ("shared", 1, LoRe), ("pooled", 1, Mine)],
)
def test_any_head_goes_through_every_command(config, frozen, head, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Head, "max_steps", 100)
    result = fit(
        config, tiny_model(), ROWS, tmp_path / "run", model__head=head, model__backbone__frozen=frozen
    )
    run, responses = result.run_dir, [{"prompt": "p", "response": row["chosen"]} for row in ROWS[:6]]
    torch.testing.assert_close(hetrlhf.score(run, ROWS), hetrlhf.score(result.model, ROWS), atol=1e-3, rtol=0)
    if config == "clustered":
        found = [result.model.clusters[f"simulated-{who:03}"] for who in range(8)]
        assert adjusted_rand_score(np.arange(8) % 2, found) == 1
    for row in hetrlhf.score(run, responses, alpha=-1, interval=0.9):
        assert row["reward_interval"][0] < row["reward"] < row["reward_interval"][1]
    assert hetrlhf.ask(run, responses, "dana", 2)[0]["information"] > 0
    assert sum(hetrlhf.pessimistic_policy(run, responses, alpha=-1).probabilities) == pytest.approx(1)
    hetrlhf.adapt(run, [row | {"annotator": "dana"} for row in ROWS[:40]], tmp_path / "adapted")
    before, after = (
        [row["probability"] for row in hetrlhf.score(own, ROWS)] for own in (run, tmp_path / "adapted")
    )
    assert after == pytest.approx(before, abs=1e-5)


def test_the_default_fit_stops_where_held_out_rows_are_best_however_late():
    truth, items, feedback = planted(1, 8000, 1)
    items = representation_of(truth.sign() * items.features)
    head = Drifts(1, 1)
    Head.fit(head, items, feedback, torch.from_numpy(feedback.annotator))
    assert head.own.item() == pytest.approx(1.5, abs=0.3)


def test_the_default_fit_shows_a_head_no_response_where_a_ranking_is_short():
    rows = [
        {"prompt": str(size), "response": str(rank), "annotator": "a", "rank": rank}
        for size in (2, 4)
        for rank in range(size)
    ]
    items = representation_of(torch.randn(6, 3))
    head = CountsResponses(3, 1).fit(items, read_feedback(rows), torch.zeros(2, dtype=torch.long))
    assert head.pairs == 1 + 6


def test_a_run_names_the_class_that_it_needs_and_imports_nothing(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "their_heads.py").write_text(
        "from hetrlhf.models.peers import LoRe\nclass Theirs(LoRe): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    head = {"class_path": "their_heads.Theirs", "init_args": {"rank": 3}}
    result = fit("shared", tiny_model(), ROWS, tmp_path / "run", model__head=head, model__backbone__frozen=1)
    assert result.model.head.weights().shape == (9, 3)
    monkeypatch.delitem(sys.modules, "their_heads")
    monkeypatch.delitem(hetrlhf.models.storable._KINDS, "their_heads.Theirs")
    with pytest.raises(InputError, match=r"^(?!.*damaged).*needs the class their_heads\.Theirs"):
        hetrlhf.load(result.run_dir)
    assert "their_heads" not in sys.modules
    table, out = write_rows(tmp_path / "rows.jsonl", ROWS[:3]), tmp_path / "scores.jsonl"
    assert main(["--import", "their_heads", "score", str(result.run_dir), str(table), "--out", str(out)]) == 0
    first = json.loads(out.read_text().splitlines()[0])
    assert first == pytest.approx(hetrlhf.score(result.model, ROWS[:3])[0], abs=1e-5)


class NoPopulation(Mine):
    def weights(self):
        return self.own


class ReadsMember(Mine):
    def forward(self, representation, item, member):
        return super().forward(representation, item, member) + member


class KeepsAttribute(Mine):
    scale = 1

    def fit(self, representation, feedback, member):
        self.scale = 5
        return super().fit(representation, feedback, member)

    def basis(self, representation):
        return self.scale * representation.features


class TakesFunction(Mine):
    def __init__(self, width, members, activation=torch.tanh):
        super().__init__(width, members)


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (NoPopulation, "members \\+ 1"),
        (ReadsMember, "only through weights"),
        (KeepsAttribute, "scores would change"),
        (TakesFunction, "JSON"),
        (functools.partial(torch.nn.Linear), "must make a Head"),
    ],
)
def test_a_head_that_would_go_wrong_later_is_refused(head, cause, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Head, "max_steps", 10)
    with pytest.raises(InputError, match=cause):
        fit("shared", tiny_model(), ROWS, tmp_path / "run", model__head=head, model__backbone__frozen=1)
    assert not (tmp_path / "run/model").exists()


def test_compare_puts_the_peers_on_its_folds(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Head, "max_steps", 60)
    rows = simulated_rows(annotators=8, labels=120, clusters=2, rank=2, noise=0.2, prompts=6)
    table = write_rows(tmp_path / "rows.jsonl", rows)
    options = ["--backbone", tiny_model("bert"), "--also", "lore,PAL,vpl", "--out", str(tmp_path / "out")]
    assert main(["compare", str(table), *options]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    models = results["models"]
    for name in ("lore", "pal", "vpl"):
        assert models[name]["records"] == models["shared"]["records"] and models[name]["log_loss"] > 0
        assert models[name]["accuracy_gain"]["mean"] == pytest.approx(
            models[name]["accuracy"] - models["pooled"]["accuracy"]
        )
        assert name in results["accuracy"]["new_people"]["models"]
    assert models["lore"]["accuracy"] > models["pooled"]["accuracy"] + 0.1
    for wrong in (["lora"], [LoRe(4, 2)], {"shared": LoRe}, [LoRe, LoRe]):
        with pytest.raises(InputError):
            hetrlhf.compare(table, "no model is loaded", also=wrong)


def test_a_likelihood_gives_the_derivatives_and_rankings_of_its_own_formula():
    margin, win, probit = torch.tensor([-1.0, 0.5]), torch.tensor([1.0, 1.0]), Likelihood("probit")
    normal = torch.distributions.Normal(0, 1)
    ratio = normal.log_prob(margin).exp() / normal.cdf(margin)
    torch.testing.assert_close(probit.derivatives(margin, win), (-ratio, ratio * (ratio + margin)))
    torch.testing.assert_close(probit.log_odds(margin).sigmoid(), normal.cdf(margin))
    scores, ranks = torch.tensor([[0.0, 2, 0.5, 9]]), torch.tensor([[3.0, 1, 2, torch.nan]])
    torch.testing.assert_close(
        probit("rankings", scores, ranks)[0], -normal.cdf(torch.tensor([1.5, 0.5])).log().sum()
    )
