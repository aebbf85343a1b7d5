"""Every module and command on the GPU or, if there is none, on a stand-in, against the same on the CPU."""

import contextlib
import json
from unittest import mock

import pytest
import torch
import transformers
import yaml

import hetrlhf
from hetrlhf import modules
from hetrlhf.api.arguments import shipped_config
from hetrlhf.cli.main import COMMANDS, main
from hetrlhf.runtime.pretrained import load_pretrained
from tests import tiny
from tests.modules import cases
from tests.stand_in_gpu import CUDA, some_gpu, stand_in_gpu

pytestmark = pytest.mark.short_chains(fold=100)

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")

ON_CUDA = {"trainer.accelerator": "cuda"}
SAMPLING = "--max_new_tokens 4 --precision fp32"
COMMAND_LINES = {
    "compare": "compare {0}/people.jsonl --backbone {0}/encoder",
    "score": "score {0}/compared/best {0}/people.jsonl --interval",
    "score by a checkpoint": "score {0}/classifier {0}/people.jsonl",
    "score with no backbone": "score {0}/columns {0}/people.jsonl --interval",
    "score aggregated": "score {0}/reward {0}/votes.jsonl --alpha -1 --interval",
    "evaluate": "evaluate {0}/reward {0}/votes.jsonl",
    "evaluate a policy": "evaluate {0}/policy {0}/prompts.jsonl --reward {0}/reward " + SAMPLING,
    "generate": "generate {0}/policy {0}/newcomer.jsonl --reward {0}/reward --best_of 2 --pessimism 0.9 "
    + SAMPLING,
    "generate from a model": "generate {0}/backbone {0}/prompts.jsonl " + SAMPLING,
    "adapt": "adapt {0}/compared/best {0}/newcomer.jsonl",
    "forget": "forget {0}/compared/best --annotator simulated-001",
    "ask": "ask {0}/compared/best {0}/newcomer.jsonl --annotator new -n 3",
    "pool": "pool {0}/opinions.jsonl --alpha -1",
    "export": "export {0}/policy --member 0",
    "experiment": "experiment {0}/plan.yaml",
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = cases.write_inputs(tmp_path_factory.mktemp("inputs"))
    cases.fit(folder, "cluster_dpo", folder / "policy")
    people = tiny.simulated_rows(annotators=5, labels=20, noise=0.1)
    people = [row | {f"{side}_size": len(row[side]) for side in ("chosen", "rejected")} for row in people]
    tiny.build(folder / "classifier", "bert", labels=1)
    opinions = [
        {"prompt": "p", "response": r, "annotator": a, "probability": 0.5} for r in "xy" for a in "ab"
    ]
    tables = {"people": people[:80], "newcomer": people[80:], "opinions": opinions}
    for name, rows in (tables | {"prompts": [{"prompt": "Plan a trip."}, {"prompt": "Go."}]}).items():
        tiny.write_rows(folder / f"{name}.jsonl", rows)
    hetrlhf.compare(people[:80], tiny.build(folder / "encoder", "bert"), folder / "compared")
    tiny.fit("pooled", "none", people, folder / "columns", data__features=["size"], model__estimator="plain")
    plan = {"experiment": 1, "title": "One", "data": str(folder / "votes.jsonl"), "seeds": [0]}
    plan |= {"backbones": {"tiny": {"name": str(folder / "encoder")}}, "variants": {"Naive": {}}}
    plan |= {"reward": {"config": "conf/reward/pooled.yaml"}, "in_process": True}
    plan |= {"settings": {"trainer.precision": "32-true", "trainer.max_steps": 1}}
    (folder / "plan.yaml").write_text(yaml.safe_dump(plan))
    return folder


@contextlib.contextmanager
def gpu_with_own_cache(folder):
    """Or it would read what the CPU has computed."""
    with pytest.MonkeyPatch.context() as patch, some_gpu() as gpu:
        patch.setenv("HETRLHF_CACHE", str(folder / "cache"))
        yield gpu


@needs_no_gpu
def test_the_stand_in_keeps_cuda_s_rules():
    with stand_in_gpu():
        layer, plain = torch.nn.Linear(2, 1).to("cuda"), torch.ones(3, 2)
        moved = plain.to(CUDA)
        layer(moved)[torch.tensor([0, 2])].sum().mul(torch.tensor(2.0)).backward()
        assert (layer.weight.grad.device, moved[0].device, plain.device.type) == (CUDA, CUDA, "cpu")
        assert layer.weight.grad.cpu().numpy().tolist() == [[4, 4]]
        for mixed in (
            lambda: layer(plain),
            lambda: plain[moved[:, 0].long()],
            lambda: torch.cat([plain, moved]),
        ):
            with pytest.raises(RuntimeError, match="same device"):
                mixed()
        with pytest.raises(TypeError, match="numpy"):
            (moved + 1).numpy()


@needs_no_gpu
@pytest.mark.parametrize("language_head", [False, True])
def test_a_loaded_model_asks_the_hub_for_no_kernels(tiny_model, language_head):
    folder = tiny_model(language_head=True)
    with stand_in_gpu():
        stock = transformers.AutoModel.from_pretrained(folder, use_kernels=True).to("cuda")
        with pytest.raises(ConnectionError, match="kernels"):
            stock.train().eval()
        load_pretrained(folder, language_head)[0].to("cuda").train().eval()


def test_nothing_is_left_out():
    assert {line.split()[0] for line in COMMAND_LINES.values()} | {"fit", "serve"} == COMMANDS.keys()
    tried = {
        yaml.safe_load(shipped_config(f"conf/{config}.yaml").read_text())["model"]["class_path"]
        for config, _ in cases.CASES.values()
    }
    kinds = [getattr(modules, name) for name in modules.__all__]
    algorithms = {kind.__name__ for kind in kinds if issubclass(kind, modules.FeedbackModule)}
    assert {name for name in algorithms if not name.endswith("Module")} == {
        path.split(".")[-1] for path in tried
    }


@pytest.mark.parametrize("case", cases.CASES)
def test_a_resumed_run_ends_as_on_the_cpu(inputs, tmp_path, case):
    short = {"trainer.max_steps": 2}
    cases.fit(inputs, case, tmp_path / "cpu", settings=short)
    with gpu_with_own_cache(tmp_path) as gpu:
        cases.fit(inputs, case, tmp_path / "gpu", settings=ON_CUDA | {"trainer.max_steps": 1})
        cases.fit(inputs, case, tmp_path / "gpu", settings=ON_CUDA | short, resume=True)
    assert gpu.operations
    cases.assert_same_run(tmp_path / "gpu", tmp_path / "cpu", 1e-2)


@pytest.mark.parametrize("start", ["classifier", "none", "ratings"])
def test_a_fit_from_scores_or_ratings_ends_as_on_the_cpu(inputs, tmp_path, start):
    settings = {"data.path": inputs / "people.jsonl", "data.features": ["size"], "trainer.max_steps": 2}
    if start == "ratings":
        settings = {"data.path": inputs / "ratings.jsonl", "data.axes": ["length"], "trainer.max_steps": 2}
    elif start == "none":
        settings |= {"model.backbone.name": start, "model.backbone.frozen": 1}
    else:
        settings |= {"model.backbone.name": inputs / start}
    cases.fit(inputs, "pooled", tmp_path / "cpu", settings=settings)
    with gpu_with_own_cache(tmp_path) as gpu:
        cases.fit(inputs, "pooled", tmp_path / "gpu", settings=settings | ON_CUDA)
    assert gpu.operations
    cases.assert_same_run(tmp_path / "gpu", tmp_path / "cpu", 1e-2)


@pytest.mark.parametrize("case", ["shared", "dpo", "ppo"])
def test_the_defaults_pick_the_gpu_and_bfloat16(inputs, tmp_path, case):
    defaults = dict.fromkeys(("trainer.accelerator", "trainer.precision", "model.estimator"))
    defaults |= {"trainer.max_steps": 2, "model.backbone.activation_checkpointing": True}
    with gpu_with_own_cache(tmp_path) as gpu:
        result = cases.fit(inputs, case, tmp_path / "run", settings=defaults)
        assert getattr(result.model, "backbone", result.model).model.device == CUDA
    assert gpu.operations and result.metrics["steps"] == 2
    assert "precision: bf16-mixed" in (tmp_path / "run/config.yaml").read_text()


def test_scores_on_a_gpu_are_in_bfloat16_by_default_and_near_the_cpu_s(inputs, tmp_path):
    rows = [{"prompt": "Plan a trip.", "response": response} for response in ("Hike.", "Eat well.", "Rest.")]
    exact = hetrlhf.load(inputs / "reward", device="cpu")
    expected = [row["reward"] for row in hetrlhf.score(exact, rows)]
    with gpu_with_own_cache(tmp_path):
        model = hetrlhf.reward_function(inputs / "reward").model
        assert (model.backbone.model.device, model.backbone.passes.dtype) == (CUDA, torch.bfloat16)
        found = [row["reward"] for row in hetrlhf.score(inputs / "reward", rows)]
    assert exact.backbone.passes.dtype == torch.float32
    assert found != expected and found == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("name", COMMAND_LINES)
def test_a_command_gives_what_it_gives_on_the_cpu(inputs, tmp_path, name):
    arguments = [word.format(inputs) for word in COMMAND_LINES[name].split()]
    arguments += ["--precision", "fp32"] * (arguments[0] in ("compare", "score", "evaluate", "adapt", "ask"))
    with mock.patch.object(torch.cuda, "is_available", lambda: False):
        assert main([*arguments, "--out", str(tmp_path / "cpu")]) == 0
    with gpu_with_own_cache(tmp_path) as gpu:
        assert main([*arguments, "--out", str(tmp_path / "gpu")]) == 0
    assert bool(gpu.operations) == (name not in ("pool", "export", "forget", "score with no backbone"))
    found, expected = (dict(cases.leaves(results(tmp_path / place, inputs))) for place in ("gpu", "cpu"))
    assert expected and found == {
        path: pytest.approx(value, rel=1e-2, abs=1e-2) if isinstance(value, float) else value
        for path, value in expected.items()
    }


def results(out, inputs):
    if out.is_file():
        text = out.read_text()
        return json.loads(text) if text.startswith("{\n") else list(map(json.loads, text.splitlines()))
    if (out / "results.json").exists():
        return results(out / "results.json", inputs)
    if (out / "model").exists():
        return hetrlhf.score(out, inputs / "newcomer.jsonl")
    return (out / "model.safetensors").read_bytes()
