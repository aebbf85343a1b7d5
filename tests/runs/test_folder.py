import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import hetrlhf
from hetrlhf import InputError
from tests.tiny import fit, simulated_rows, write_rows

TEXTS = ["Plan a trip.", [" Take the train.", " Travel alone."]]


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    data = write_rows(folder / "votes.jsonl", simulated_rows())
    variants = {
        "full": ("pooled", "llama", {}),
        "lora": ("shared", "llama", {"model__backbone__lora_rank": 2}),
        "lora_gpt2": ("pooled", "gpt2", {"model__backbone__lora_rank": 2}),
        "encoder": (
            "clustered",
            "bert",
            {"model__projection": 3, "model__bound": 2, "model__link": "probit"},
        ),
    }
    results = {}
    for name, (config, architecture, settings) in variants.items():
        backbone = shutil.copytree(tiny_model(architecture), folder / "backbone")
        results[name] = fit(
            config, backbone, data, folder / name, model__optimizer__learning_rate=1e-2, **settings
        )
        shutil.rmtree(backbone)
    return results


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs["full"].run_dir, tmp_path / "run")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_fresh_process_scores_the_same_without_the_original_backbone(runs):
    program = "import hetrlhf, sys; models = map(hetrlhf.load, sys.argv[1:]);"
    program += f"print([model.score_members(*{TEXTS}).tolist() for model in models])"
    folders = [result.run_dir for result in runs.values()]
    printed = subprocess.check_output([sys.executable, "-c", program, *folders], text=True)
    for result, scores in zip(runs.values(), json.loads(printed), strict=True):
        torch.testing.assert_close(
            torch.tensor(scores), result.model.score_members(*TEXTS), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize(("file", "weight"), [("head", "head.own"), ("backbone/model", "norm.weight")])
def test_a_missing_weight_is_an_error(run, file, weight):
    path = run / "model" / f"{file}.safetensors"
    save_file({name: value for name, value in load_file(path).items() if name != weight}, path)
    edit(run / "model/model.json", files={})
    with pytest.raises(InputError, match=f"damaged.*{weight.removeprefix('head.')}"):
        hetrlhf.load(run)


@pytest.mark.parametrize("file", ["backbone/chat_template.jinja", "backbone/tokenizer_config.json"])
def test_a_file_that_the_model_would_load_without_is_still_needed(run, file):
    (run / "model" / file).unlink()
    with pytest.raises(InputError, match=f"damaged: model/{file} is missing"):
        hetrlhf.load(run)


def test_any_file_that_has_changed_at_the_same_size_is_refused(run):
    paths = [path for path in (run / "model").rglob("*.*") if path.name != "model.json"]
    assert {"head.safetensors", "model.safetensors", "tokenizer.json"} < {path.name for path in paths}
    for path in paths:
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
        with pytest.raises(InputError, match=f"damaged: model/.*{path.name}"):
            hetrlhf.load(run)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "upgrade hetrlhf"),
        ({"head": {"kind": "os.system", "settings": {}}}, "needs the class os.system"),
        ({"backbone": None}, "damaged"),
    ],
)
def test_a_newer_or_altered_manifest_is_refused(run, changes, message):
    edit(run / "model/model.json", **changes)
    with pytest.raises(InputError, match=message):
        hetrlhf.load(run)


def test_loading_neither_unpickles_nor_imports_what_the_folder_names(run, tmp_path, monkeypatch):
    backbone, marker = run / "model/backbone", tmp_path / "imported"
    (tmp_path / "planted.py").write_text(f"open({str(marker)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    edit(backbone / "config.json", auto_map={"AutoModel": "planted.Model"}, architectures=["planted.Model"])
    edit(run / "model/model.json", files={})
    (run / "config.yaml").write_text("model: {class_path: planted.Model}")
    for module, name in ((torch, "load"), (pickle, "load"), (pickle, "loads")):
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("unpickled"))
    assert hetrlhf.load(run).score(*TEXTS).shape == (2,)
    assert not marker.exists()
    (backbone / "model.safetensors").rename(backbone / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin has no place"):
        hetrlhf.load(run)
