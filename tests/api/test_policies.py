import json
import math

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hetrlhf
from hetrlhf import InputError
from hetrlhf.cli.main import main
from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.policy import REFERENCE, Policy
from hetrlhf.models.policy.sampling import sample
from tests import tiny, words
from tests.tiny import fit, simulated_rows, write_rows

PROMPTS = [{"prompt": "a"}, {"prompt": "b c"}, {"prompt": "a"}]


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return words.build(tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="module")
def votes(tmp_path_factory):
    return write_rows(
        tmp_path_factory.mktemp("data") / "votes.jsonl", simulated_rows(None, labels=20, prompts=40)
    )


@pytest.fixture(scope="module")
def reward_run(tiny_model, votes, tmp_path_factory):
    """On an encoder, whose tokenizer is not the policies'."""
    run = tmp_path_factory.mktemp("reward") / "run"
    return fit("clustered", tiny_model("bert"), votes, run, model__backbone__frozen=1).run_dir


def tilted(language, liked):
    """A policy for each of the `liked` words, which it says more often; the reference is untouched."""
    torch.manual_seed(0)
    policy = Policy(
        BackboneConfig(language, 0), [str(n) for n in range(len(liked))], {"1": 0, "y": 1, "z": 1}
    )
    optimizer = torch.optim.Adam([p for p in policy.parameters() if p.requires_grad], 0.005)
    for _ in range(15):
        for member, word in enumerate(liked):
            items = [words.as_items(policy, p, [[2 + words.WORDS.index(word)]])[0] for p in ("a", "b c")]
            (-policy(items, member).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return policy


@pytest.fixture(scope="module")
def two_policies(language):
    return tilted(language, "ab")


@pytest.mark.parametrize("config", tiny.POLICIES)
def test_each_config_trains_and_its_folder_gives_the_same_policy(
    config, tiny_model, votes, reward_run, tmp_path
):
    reward = {"model__reward__run" if config == "ppo" else "model__preview__reward": reward_run}
    length = {f"model__{'rollout' if config == 'ppo' else 'preview'}__max_new_tokens": 4}
    backbone = tiny_model(language_head=True, tie_word_embeddings=True)
    result = fit(
        config,
        backbone,
        votes,
        tmp_path,
        trainer__max_steps=3,
        model__optimizer__learning_rate=1e-2,
        **reward | length,
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (
        metrics["steps"] == 3
        and metrics["truncated"] == 0 < metrics["train_records"] < metrics["train_tokens"]
    )
    loaded, base = hetrlhf.load(tmp_path), Policy(BackboneConfig(backbone, 1))
    items = base.text.encode(read_feedback(votes))[:6]
    with torch.no_grad():
        torch.testing.assert_close(loaded(items, REFERENCE), base(items))
        for member in range(len(loaded.members)):
            torch.testing.assert_close(loaded(items, member), result.model(items, member))
            assert (loaded(items, member) - base(items)).abs().max() > 0.01
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()
    shown = ("kl", "length", "eos_rate", "worst_member_reward", "member_reward/0", "member_reward/1")
    assert all(any(tag.endswith(f"/{name}") for tag in tags["scalars"]) for name in shown)
    assert sum(tag.endswith("text_summary") for tag in tags["tensors"]) == len(loaded.members)


def test_a_policy_run_is_a_backbone_for_the_next_stage(language, tmp_path):
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c", "split": "train"}]
    )
    first = fit("sft", language, rows, tmp_path / "sft", model__optimizer__learning_rate=0.1).model
    second = fit("dpo", tmp_path / "sft", rows, tmp_path / "dpo", model__backbone__lora_rank=2).model
    items = words.as_items(first, "a", [[3, 1]])
    torch.testing.assert_close(second(items, REFERENCE), first(items).detach())
    third = fit("dpo", tmp_path / "dpo", rows, tmp_path / "third").model
    torch.testing.assert_close(third(items, REFERENCE), second(items).detach())


def test_cluster_dpo_starts_from_a_runs_clusters(tiny_model, votes, reward_run, tmp_path):
    from hetrlhf.data import FeedbackDataModule
    from hetrlhf.modules import ClusterDPO

    module = ClusterDPO(start_run=str(reward_run), backbone=BackboneConfig(tiny_model(language_head=True)))
    module.prepare(data := FeedbackDataModule(str(votes)))
    started = dict(zip(data.feedback.annotators, module.membership.cluster.tolist(), strict=True))
    assert started == hetrlhf.load(reward_run).clusters
    with pytest.raises(InputError, match="it has 2 clusters, not 3"):
        fit("cluster_dpo", "absent", votes, tmp_path, model__start_run=reward_run, model__clusters=3)


def test_diverging_stops_the_run_and_keeps_the_last_good_checkpoint(language, tmp_path):
    from hetrlhf.data import FeedbackDataModule
    from hetrlhf.modules import SFT

    module = SFT(backbone=BackboneConfig(language, 0.5))
    module.prepare(data := FeedbackDataModule([{"prompt": "a", "response": "b", "split": "train"}]))
    weight = module.policy.model.get_output_embeddings().weight
    weight.register_hook(lambda gradient: gradient * (torch.nan if module.global_step == 2 else 1))
    with pytest.raises(InputError, match="not finite after step 3"):
        tiny.train(module, data, max_epochs=5, callbacks=ModelCheckpoint(tmp_path), enable_checkpointing=True)
    (kept,) = (torch.load(path) for path in tmp_path.glob("*.ckpt"))
    assert kept["global_step"] == 2 and all(tensor.isfinite().all() for tensor in kept["state_dict"].values())


def test_generate_serves_each_rows_annotator_or_the_one_named(two_policies):
    def first_words(rows, **options):
        return [
            line["response"]
            for line in hetrlhf.generate(two_policies, rows, max_new_tokens=1, temperature=0, **options)
        ]

    assert first_words([{"prompt": "a", "annotator": who} for who in ("y", "1", "stranger")]) == [
        "b",
        "a",
        "b",
    ]
    assert first_words(PROMPTS, annotator="1") == ["a"] * 3  # the annotator, and not the cluster of that name
    assert first_words(PROMPTS, member="1") == ["b"] * 3
    with pytest.raises(InputError, match=r"name one of the run's 2 members \(0, 1\)"):
        first_words(PROMPTS)
    for name in ("nobody", "0"):
        with pytest.raises(InputError, match=f"no annotator '{name}'"):
            first_words(PROMPTS, annotator=name)


def test_an_annotator_whom_nothing_would_serve_is_refused(language, reward_run):
    for options in ({}, {"reward": reward_run, "alpha": 0}):
        with pytest.raises(InputError, match="a reward run and no alpha"):
            hetrlhf.generate(language, PROMPTS, annotator="simulated-000", **options)


def test_a_short_model_leaves_half_its_length_for_the_response(language, caplog):
    policy = Policy(BackboneConfig(language, 1, max_length=8))
    policy.text.stops = []
    (line,) = hetrlhf.generate(policy, [{"prompt": "a b c d e f"}])
    assert len(line["response"].split()) == 4 and "1 prompts lost their middle" in caplog.text
    with pytest.raises(InputError, match="leaves no room for a prompt"):
        hetrlhf.generate(policy, PROMPTS, max_new_tokens=8)


def test_ppo_holds_out_some_of_very_few_prompts(language, reward_run, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": word} for word in words.WORDS[:10]])
    settings = {
        "model__reward__run": reward_run,
        "model__reward__alpha": 0,
        "model__rollout__max_new_tokens": 2,
    }
    metrics = fit("ppo", language, prompts, tmp_path / "run", **settings).metrics
    assert (metrics["train_records"], metrics["validation"]["records"]) == (9, 1)


def test_best_of_n_is_the_best_under_a_personal_or_an_aggregated_reward(language):
    tastes = [[1.0, -1, 0.4], [-1, 1, 0.4]]
    reward, policy = words.counting_reward(language, tastes), Policy(BackboneConfig(language, 1))
    candidates = sample(policy, ["a"], 40, 3, [[5, 0, 0]]).texts
    rewards = (
        torch.tensor([[float(text.count(word)) for word in "abc"] for text in candidates])
        @ torch.tensor(tastes).T
    )
    options = {"reward": reward, "best_of": 40, "max_new_tokens": 3, "seed": 5}
    lines = hetrlhf.generate(
        language, [{"prompt": "a", "annotator": who} for who in "01"], precision="fp32", **options
    )
    assert lines == [
        {"prompt": "a", "response": candidates[rewards[:, m].argmax()], "annotator": str(m)} for m in (0, 1)
    ]
    (fair,) = hetrlhf.generate(policy, PROMPTS[:1], alpha=-torch.inf, **options)
    assert fair["response"] == candidates[(rewards - rewards.mean(0)).amin(1).argmax()]
    assert len({fair["response"], *(line["response"] for line in lines)}) == 3


def test_evaluate_says_who_gains_and_who_loses(language, two_policies):
    reward = words.counting_reward(language, [[1.0, 0], [1, 0], [0, 1]], annotators={"1": 0, "y": 1, "z": 2})
    metrics = hetrlhf.evaluate(two_policies, PROMPTS, reward=reward, samples=1500, max_new_tokens=1)
    items = [words.as_items(two_policies, prompt, words.all_responses(1)) for prompt in ("a", "b c")]
    with torch.no_grad():
        masses = {
            m: torch.stack([two_policies(own, m)[:, 0, 0].exp() for own in items]) for m in (0, 1, REFERENCE)
        }
    for name, policy, word in (("0", 0, 2), ("1", 1, 2), ("2", 1, 3)):
        gain = (masses[policy] - masses[REFERENCE])[:, word].mean().item()
        member = metrics["members"][name]
        assert member["policy"] == str(policy)
        assert [member["gain"], member["win_rate"]] == pytest.approx([gain, (1 + gain) / 2], abs=0.03)
    assert metrics["worst_member"] == "1" and metrics["worst_gain"] < 0 < metrics["members"]["2"]["gain"]
    kl = (masses[0] * (masses[0] / masses[REFERENCE]).log()).sum(1).mean()
    assert metrics["policies"]["0"]["kl"] == pytest.approx(kl.item(), abs=0.08)


def test_the_commands(tiny_model, votes, reward_run, tmp_path, capsys):
    run, out = str(tmp_path / "run"), tmp_path / "out"
    train = ["fit", "--config", "conf/policy/ppo.yaml", "--data.path", str(votes), "--run_dir", run]
    train += ["--model.backbone.name", tiny_model(language_head=True), "--model.reward.run", str(reward_run)]
    train += ["--model.reward.alpha", "-inf", "--model.reward.pessimism", "0.9", "--trainer.max_steps", "1"]
    assert main([*train, "--model.rollout.max_new_tokens", "3"]) == 0
    chat = [{"role": "user", "content": "Plan a trip."}]
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": p} for p in ("x", chat, "x")])
    common = [run, str(prompts), "--out", str(out), "--reward", str(reward_run), "--max_new_tokens", "3"]
    assert main(["generate", *common, "--best_of", "3", "--alpha", "-inf", "--pessimism", "0.9"]) == 0
    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert [line["prompt"] for line in lines] == ["x", chat, "x"] and lines[0] != lines[2]
    assert main(["evaluate", *common]) == 0
    assert json.loads(out.read_text())["members"].keys() == {"0", "1"}
    assert "of 2 members lose" in capsys.readouterr().out
    assert main(["ask", run, str(votes), "--annotator", "new", "--out", str(out)]) == 2
    assert "a reward run is needed here, and this is a policy run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ("ppo", {}, "PPO needs --model.reward.run"),
        ("ppo", {"model__reward__run": "absent"}, "not a finished run folder"),
        (
            "ppo",
            {"model__reward__run": None, "model__reward__member": "nobody"},
            "name one of the run's 2 members",
        ),
        ("ppo", {"model__reward__member": "0", "model__reward__alpha": 0}, "give only one of"),
        ("ppo", {"model__rollout__samples": 0}, "model.rollout.samples must be at least 1"),
        ("dpo", {"model__backbone__frozen": 1}, "frozen must be under 1"),
        ("dpo", {"model__beta": 0}, "beta must be positive"),
        ("cluster_dpo", {"model__clusters": 5}, "5 clusters need as many annotators, not 4"),
    ],
)
def test_bad_settings_are_refused_before_a_model_loads(
    config, settings, message, votes, reward_run, tmp_path
):
    settings = {name: reward_run if value is None else value for name, value in settings.items()}
    with pytest.raises(InputError, match=message):
        fit(config, "no/such-model", votes, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("config", "holders"), [("shared", set()), ("dpo", {"events"})])
def test_only_the_files_that_the_manual_names_hold_users_text(config, holders, tiny_model, tmp_path):
    rows = [row | {"prompt": f"PRIVATE {row['prompt']}"} for row in simulated_rows()]
    fit(config, tiny_model(language_head=True), rows, tmp_path, trainer__max_steps=1)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.name.split(".")[0] for path in files if b"PRIVATE" in path.read_bytes()} == holders


def test_a_policy_keeps_the_weights_that_held_out_rows_favour_and_says_so(language, tmp_path):
    pair = {"prompt": "a", "chosen": "b", "rejected": "c", "split": "train"}
    against = {"prompt": "a a", "chosen": "c", "rejected": "b", "split": "validation"}
    settings = {"model__optimizer__learning_rate": 1e-3, "trainer__logger": False}
    short, long = (
        fit("dpo", language, [pair, against], tmp_path / str(epochs), trainer__max_epochs=epochs, **settings)
        for epochs in (1, 3)
    )
    assert (long.metrics["steps"], long.metrics["kept_step"]) == (3, 1)
    assert "Kept the weights of step 1" in long.metrics["notes"][-1]
    assert hetrlhf.score(long.run_dir, [pair]) == hetrlhf.score(short.run_dir, [pair])


def test_ppo_holds_its_kl_to_the_number_of_judged_responses(tiny_model, reward_run, votes, tmp_path):
    prompts = [{"prompt": "Plan.", "split": "train"}, {"prompt": "Go.", "split": "validation"}]
    settings = {"model__reward__run": reward_run, "model__reward__member": 0, "trainer__logger": False}
    settings |= {
        "model__rollout__max_new_tokens": 4,
        "model__optimizer__learning_rate": 0.1,
        "model__update__epochs": 8,
    }
    metrics = fit("ppo", tiny_model(language_head=True), prompts, tmp_path, **settings).metrics
    supported, held = math.log(len(set(read_feedback(votes).responses))), metrics["validation"]
    assert f"Steered the KL to {supported:.1f} nats" in metrics["notes"][-1]
    assert held["kl"] > supported
    assert held["objective"] == pytest.approx(held["score"] - held["kl"] + supported, abs=1e-3)
