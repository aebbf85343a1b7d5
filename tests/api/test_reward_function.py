import math

import datasets
import pytest
import torch
import transformers
import trl

import hetrlhf
from hetrlhf import InputError
from tests import tiny
from tests.tiny import fit, simulated_rows, write_rows

PROMPTS = ["Plan a trip.", "Plan a walk.", "Plan a trip."]
COMPLETIONS = [" Take the train.", "", " Take the train."]


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """The default run, whose Bayesian head no classifier can express."""
    folder = tmp_path_factory.mktemp("reward")
    votes = write_rows(folder / "votes.jsonl", simulated_rows(labels=60))
    return fit("shared", tiny_model(), votes, folder / "run", model__backbone__frozen=1).run_dir


def test_each_form_of_the_callable_agrees_with_the_members_scores(run):
    model = hetrlhf.load(run)
    each = torch.cat([model.score_members(p, [c]) for p, c in zip(PROMPTS, COMPLETIONS, strict=True)])
    population = torch.cat([model.score(p, [c]) for p, c in zip(PROMPTS, COMPLETIONS, strict=True)])
    people = {"annotator": ["simulated-001", "a stranger", "simulated-002"]}
    for options, columns, expected in [
        ({}, {}, population),
        ({}, people, torch.stack([each[0, 1], population[1], each[2, 2]])),
        ({"member": "simulated-003"}, people, each[:, 3]),
        ({"alpha": -math.inf}, people, (each - model.anchors()).amin(1)),
        ({"alpha": 0}, {}, (each - model.anchors()).mean(1)),
    ]:
        rewards = hetrlhf.reward_function(model, pessimism=0, **options)(PROMPTS, COMPLETIONS, **columns)
        assert rewards == pytest.approx(expected.tolist(), abs=1e-4)


def test_unclear_requests_are_refused(run):
    with pytest.raises(InputError, match="not both"):
        hetrlhf.reward_function(run, member="simulated-000", alpha=0)
    with pytest.raises(InputError, match="name one of"):
        hetrlhf.reward_function(run, member="nobody")
    people = ["simulated-001", "simulated-000", "simulated-002"]
    with pytest.raises(InputError, match="rename user_id to annotator"):
        hetrlhf.reward_function(run)(PROMPTS, COMPLETIONS, user_id=people, completion_ids=[[1], [], [2]])


@pytest.mark.parametrize(
    ("algorithm", "alpha", "prompt"),
    [("GRPO", -math.inf, "Plan a trip."), ("RLOO", None, [{"role": "user", "content": "Plan a trip."}])],
)
def test_a_real_trl_step_trains_on_our_rewards(algorithm, alpha, prompt, run, tiny_model, tmp_path):
    sampled = []

    def listener(completions, **_):
        sampled.extend(completions)
        return [0.0] * len(completions)

    torch.manual_seed(0)
    policy = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(tiny_model())
    )
    before = policy.lm_head.weight.clone()
    reward = hetrlhf.reward_function(run, alpha=alpha, pessimism=0 if alpha is None else None)
    size = {
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "max_completion_length": 6,
        "max_steps": 1,
    }
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1}
    trainer = getattr(trl, f"{algorithm}Trainer")(
        policy,
        reward_funcs=[reward, listener],
        args=getattr(trl, f"{algorithm}Config")(tmp_path, learning_rate=1e-2, beta=0, **size | quiet),
        train_dataset=datasets.Dataset.from_list([{"prompt": prompt, "annotator": "simulated-001"}] * 4),
        processing_class=tiny.tokenizer(),
    )
    trainer.train()
    rows = [{"prompt": prompt, "response": response, "annotator": "simulated-001"} for response in sampled]
    expected = [row["reward"] for row in hetrlhf.score(run, rows, alpha=alpha)]
    logged = trainer.state.log_history[0][f"rewards/{reward.__name__}/mean"]
    assert len(expected) == 4 and logged == pytest.approx(sum(expected) / 4, abs=1e-4)
    assert not torch.equal(policy.lm_head.weight, before)
