import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import huggingface_hub
import pytest

import hetrlhf
from hetrlhf.cli.main import main
from hetrlhf.data import FeedbackDataModule
from hetrlhf.models.config import BackboneConfig
from hetrlhf.modules import PooledReward
from hetrlhf.training import progress
from tests.tiny import simulated_rows, train, write_rows

SHARED = [
    "fit",
    "--config",
    "conf/reward/shared.yaml",
    "--model.backbone.name",
    "no-such-backbone",
    "--run_dir",
    "run",
]
FILES = {
    "column.csv": "prompt,chosen\np,x\n",
    "anonymous.csv": "prompt,chosen,rejected\np,x,y\n",
    "broken.jsonl": '{"prompt": "p", "chosen": "x", "rejected": "y"}\n{"prompt": \n',
    "empty.jsonl": "",
    "number.jsonl": '{"prompt": "p", "chosen": 1, "rejected": "y"}\n',
    "typo.yaml": "model:\n  init_args:\n    backbone:\n      frozn: 1\n",
    "section.yaml": "trainr:\n  max_epochs: 1\n",
    "syntax.yaml": "model: [\n",
}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([*SHARED, "--data.path", "column.csv"], ["column.csv", "'rejected'"]),
        ([*SHARED, "--data.path", "anonymous.csv"], ["anonymous.csv", "'annotator'"]),
        ([*SHARED, "--data.path", "broken.jsonl"], ["broken.jsonl", "line 2"]),
        ([*SHARED, "--data.path", "empty.jsonl"], ["empty.jsonl", "empty"]),
        ([*SHARED, "--data.path", "number.jsonl"], ["line 1", "'chosen' must be text"]),
        ([*SHARED, "--data.path", "absent.csv"], ["absent.csv", "no such file"]),
        (SHARED, ["--data.path"]),
        ([*SHARED, "--config", "typo.yaml"], ["typo.yaml", "frozn"]),
        ([*SHARED, "--config", "section.yaml"], ["section.yaml", "trainr"]),
        ([*SHARED, "--config", "syntax.yaml"], ["syntax.yaml"]),
        ([*SHARED, "--config", "conf/absent.yaml"], ["conf/absent.yaml"]),
        ([*SHARED, "--data.pth", "x"], ["data.pth"]),
        ([*SHARED, "--model.backbone.frozn", "1"], ["frozn"]),
        ([*SHARED, "--model.backbone.frozen", "70"], ["frozen", "0 to 1"]),
        ([*SHARED, "--data.batch_size", "many"], ["batch_size"]),
        (["fit"], ["--config"]),
        (["score", "nowhere", "anonymous.csv", "--out", "out"], ["nowhere", "not a finished run"]),
        (["scor"], ["scor"]),
        (["--import", "absent_module", "score"], ["--import absent_module", "No module"]),
        (["--import", "./own.py", "score"], ["./own.py", "not by its path"]),
        (["--import"], ["--import", "expected one argument"]),
        ([*SHARED, "--data.path"], ["--data.path needs a value"]),
        (["fit", "--data.path", "anonymous.csv"], ["--config"]),
        (["fit", "--model.backbone.frozen", "1"], ["--config"]),
        (["fit", "--model.help", "Absent"], ["Absent"]),
        (["fit", "anonymous.csv"], ["'anonymous.csv'", "--data.path"]),
        ([*SHARED, "--data", "anonymous.csv"], ["'anonymous.csv'", "--data.path"]),
        ([*SHARED, "--out", "folder"], ["'--out folder'", "--run_dir"]),
        (["score", "anonymous.csv", ".", "--out", "../out"], ["anonymous.csv", "not a finished run"]),
        (["score", "nowhere", "anonymous.csv", "--out", "out.CSV"], ["out.CSV", ".jsonl"]),
    ],
)
def test_bad_input_ends_in_one_short_message_and_writes_nothing(
    arguments, named, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    assert main(arguments) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("hetrlhf: error: ") and len(message) < 300
    assert [word for word in named if word not in message] == []
    assert {path.name for path in tmp_path.iterdir()} == FILES.keys()


def test_fit_then_the_suggested_command_then_evaluate(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = simulated_rows(None, labels=150, prompts=40, noise=0.1)  # enough for the personal head to be kept
    write_rows(tmp_path / "votes.jsonl", rows)
    assert main([*SHARED, "--model.backbone.name", tiny_model(), "--data.path", "votes.jsonl"]) == 0
    printed = capsys.readouterr().out
    assert "pooled" in printed and "personalised" in printed and "\r" not in printed
    assert main(printed.splitlines()[-1].split()[1:]) == 0
    assert len((tmp_path / "scores.jsonl").read_text().splitlines()) == len(rows)
    write_rows(tmp_path / "new.jsonl", [row | {"worker": "new"} for row in rows[:3]])
    assert main(["evaluate", "run", "new.jsonl", "--out", "m.json", "--columns", "annotator=worker"]) == 0
    assert "3 rows have no annotator seen in training" in capsys.readouterr().err
    assert json.loads((tmp_path / "m.json").read_text())["records"] == 3


def test_a_log_gets_lines_of_progress(tiny_model, monkeypatch):
    monkeypatch.setattr(progress.logger, "info", (lines := []).append)
    module, data = (
        PooledReward(BackboneConfig(tiny_model())),
        FeedbackDataModule(simulated_rows(), batch_size=20),
    )
    train(module, data, callbacks=[progress.ProgressLines(seconds=0)])
    assert [line.partition(", train/loss 0.")[0] for line in lines] == [
        f"Epoch 0, batch {n} of 2" for n in (1, 2)
    ]


def test_names_outside_the_locale_s_encoding_are_printed_and_stored(tiny_model, tmp_path):
    rows = [{"prompt": f"Q{at // 2}", "response": f"go {at}", "清晰": at % 7} for at in range(60)]
    write_rows(tmp_path / "ratings.jsonl", rows)
    (tmp_path / "axes.yaml").write_text('data:\n  axes: ["\\u6e05\\u6670"]\n')
    options = ["--config=conf/reward/axes.yaml", "--config=axes.yaml", "--data.path=ratings.jsonl"]
    command = [sys.executable, "-m", "hetrlhf", "fit", *options, f"--model.backbone.name={tiny_model()}"]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([*command, "--run_dir=run"], cwd=tmp_path, env=ascii_only, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert rb"\u6e05\u6670" in done.stdout and b"leaked" not in done.stderr
    assert "清晰" in (tmp_path / "run/config.yaml").read_text("utf-8")


def test_the_version_is_the_package_s(capsys):
    assert main(["--version"]) == 0
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"hetrlhf {project['version']}\n"


def test_help_and_the_formulas_load_no_training_library():
    program = (
        "import sys, hetrlhf.cli.main, hetrlhf.cli.commands.score; main = hetrlhf.cli.main.main;"
        "assert (main(['fit', '--help']), main(['fit', '--config', 'conf/absent.yaml'])) == (0, 2);"
        "assert 'torch' not in sys.modules;"
        "import hetrlhf.functional; assert not {'lightning', 'transformers'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_short_help_names_only_options_that_the_long_helps_have(capsys):
    for arguments in (
        ["--help-all"],
        *(["--model.help", "PPO", f"--model.{part}.help"] for part in ("backbone", "reward")),
    ):
        with pytest.raises(SystemExit, match="0"):
            main(["fit", *arguments])
    full = capsys.readouterr().out.replace("init_args.", "")
    assert main(["fit", "--help"]) == 0
    options = set(re.findall(r"--\w+(?:\.\w+)*", capsys.readouterr().out))
    assert {option for option in options if option not in full} == {"--data.columns.annotator"}


def test_every_module_imports_and_says_what_it_is_for():
    names = [found.name for found in pkgutil.walk_packages(hetrlhf.__path__, "hetrlhf.")]
    assert [name for name in names if not importlib.import_module(name).__doc__] == []


def test_the_quickstart_personalises_on_its_real_backbone(tmp_path, monkeypatch, capsys):
    try:
        huggingface_hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    except OSError:
        pytest.skip("the pretrained backbone cannot be downloaded")
    monkeypatch.chdir(tmp_path)
    assert main(["fit", "--config", "conf/quickstart.yaml"]) == 0
    printed = capsys.readouterr().out
    accuracy = {
        name: float(value) for name, value in re.findall(r"(pooled|personalised) +([\d.]+)%", printed)
    }
    assert accuracy["personalised"] > accuracy["pooled"] + 5
    assert printed.splitlines()[-1].split()[:2] == ["hetrlhf", "compare"]


def test_own_modules_are_imported_from_the_current_folder_first(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    Path("own_notes.py").write_text("print('# noted')")
    Path("own_reward.py").write_text("from hetrlhf.modules import PooledReward\nclass Own(PooledReward): ...")
    imports = ["--import", "own_notes", "--import=own_reward"]
    assert main([*imports, *SHARED, "--model", "Own", "--print_config"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("# noted") and "class_path: own_reward.Own" in printed


@pytest.mark.parametrize(("frozen", "asked"), [(0.5, True), (1, False)])
def test_the_command_keeps_freed_memory_where_layers_train(frozen, asked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hetrlhf.cli.commands.fit.keep_freed_memory", lambda: calls.append(True))
    calls = []
    assert main([*SHARED, f"--model.backbone.frozen={frozen}", "--trainer.accelerator=cpu"]) == 2
    assert bool(calls) == asked
