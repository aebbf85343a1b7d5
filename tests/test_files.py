import multiprocessing
import os
import signal
import stat
from pathlib import Path

import pytest

import hetrlhf
from hetrlhf import InputError
from hetrlhf.feedback.read import read_feedback
from hetrlhf.files import atomic, require_output_file, require_unused
from tests.tiny import fit, simulated_rows, write_rows

ROWS = simulated_rows()
OPINIONS = [{"prompt": "p", "response": "x", "annotator": "a", "probability": 1}]
LABELS = {
    "comparisons": '{"prompt":"p","chosen":"x","rejected":"y","annotator":"a"}\n',
    "other names": '{"question":"p","better":"x","worse":"y"}\n',
    "demonstrations": '{"prompt":"p","response":"x"}\n',
    "an array": '[\n  {"prompt": "p", "response": "x", "stars": 4}\n]\n',
    "columns": '{\n  "split": ["train"], "prompts": ["p"], "liked": [1]\n}\n',
    "ids": '{"reward":1,"worker":"a"}\n',
    "a late answer": '{"reward":0.5}\n' * 3000 + '{"reward":0.5,"agreed":true}\n',
    "text": "prompt\tchosen\trejected\np\tx\ty\n",
}


@pytest.fixture(scope="module")
def commands(tiny_model, tmp_path_factory):
    """Each writes a file, from rows in memory."""
    folder, backbone = tmp_path_factory.mktemp("runs"), tiny_model(language_head=True)
    data = write_rows(folder / "votes.jsonl", ROWS)
    reward = fit("shared", backbone, data, folder / "reward", model__estimator="plain").model
    policy = fit("sft", backbone, data, folder / "policy", model__preview__prompts=0).model
    responses = [{"prompt": "p", "response": "x"}]
    return {
        "score": lambda out: hetrlhf.score(reward, ROWS[:3], out),
        "score with limits": lambda out: hetrlhf.score(reward, ROWS[:3], out, interval=0.9),
        "score responses": lambda out: hetrlhf.score(reward, responses, out, interval=0.9),
        "ask": lambda out: hetrlhf.ask(reward, ROWS[:3], "dana", 2, out),
        "evaluate": lambda out: hetrlhf.evaluate(reward, ROWS[:3], out),
        "evaluate a policy": lambda out: hetrlhf.evaluate(policy, responses, out, max_new_tokens=2),
        "pool": lambda out: hetrlhf.pool(OPINIONS, 0, out),
        "generate": lambda out: hetrlhf.generate(policy, responses, out, max_new_tokens=2),
    }


@pytest.mark.parametrize("text", LABELS.values(), ids=LABELS)
def test_no_command_replaces_people_s_work(commands, tmp_path, text):
    (out := tmp_path / "labels.json").write_text(text)
    for command in commands.values():
        with pytest.raises(InputError, match=r"labels\.json .*never overwritten"):
            command(out)
    assert out.read_text() == text


def test_each_command_replaces_an_empty_file_and_its_own_output(commands, tmp_path):
    for name, command in commands.items():
        (out := tmp_path / f"{name}.jsonl").touch()
        command(out)
        first = out.stat()
        command(out)
        assert out.stat().st_size == first.st_size > 0 and out.stat().st_ino != first.st_ino
    assert read_feedback(tmp_path / "generate.jsonl").prompts == ["p"]
    commands["score"](tmp_path / "generate.jsonl")


def test_a_response_that_was_edited_by_hand_is_kept(commands, tmp_path):
    commands["generate"](out := tmp_path / "responses.jsonl")
    out.write_bytes(out.read_bytes().replace(b'"response":"', b'"response":"Better: '))
    with pytest.raises(InputError, match="never overwritten"):
        commands["generate"](out)
    assert read_feedback(out).responses[0].startswith("Better:")


def test_no_output_spoils_a_run(tiny_model, tmp_path):
    run = fit("pooled", tiny_model(), ROWS, tmp_path / "run").run_dir
    with pytest.raises(InputError, match="inside a run's model"):
        hetrlhf.score(run, ROWS, run / "model/backbone/scores.jsonl")
    assert len(hetrlhf.score(run, ROWS, run / "scores.jsonl")) == len(ROWS)


def test_the_current_folder_is_filled_and_stays_itself(tiny_model, tmp_path, monkeypatch):
    run = fit("pooled", tiny_model(), ROWS, tmp_path / "run").run_dir
    (here := tmp_path / "here").mkdir(mode=0o700)
    monkeypatch.chdir(here)
    hetrlhf.export(run, ".")
    assert Path("config.json").is_file() and not list(Path().glob(".*"))
    assert stat.S_IMODE(here.stat().st_mode) == 0o700
    with pytest.raises(InputError, match="never overwritten"):
        hetrlhf.export(run, ".")


def test_a_folder_that_was_taken_meanwhile_is_left_alone(tmp_path):
    with pytest.raises(InputError, match="never overwritten"), atomic(tmp_path) as scratch:
        scratch.mkdir()
        (scratch / "results.json").write_text("ours")
        (tmp_path / "results.json").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


@pytest.mark.parametrize("out", ["a file/out", "x" * 300, "loop/out"], ids=["file", "long", "loop"])
def test_an_unwritable_place_is_found_before_the_input_is_read(out, tiny_model, tmp_path):
    (tmp_path / "a file").touch()
    (tmp_path / "loop").symlink_to("loop")
    for command in (
        lambda out: hetrlhf.compare("absent.csv", "absent", out),
        lambda out: hetrlhf.adapt("absent", "absent.csv", out),
        lambda out: hetrlhf.score("absent", "absent.csv", out),
        lambda out: hetrlhf.experiment("conf/paper/experiment1.yaml", out),
        lambda out: fit("pooled", "absent", "absent.csv", out),
        lambda out: fit("pooled", "absent", "absent.csv", out, resume=True),
    ):
        with pytest.raises(InputError, match="cannot be written"):
            command(tmp_path / out)


def die_while_saving(out):
    with atomic(out) as scratch:
        scratch.mkdir()
        (scratch / "weights").write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("next_command", [require_unused, require_output_file])
def test_the_next_command_clears_a_killed_save_and_spares_a_live_one(next_command, tmp_path):
    (tmp_path / ".draft.partial").write_text("a user's own")
    killed = multiprocessing.get_context("fork").Process(target=die_while_saving, args=[tmp_path / "dead"])
    killed.start()
    killed.join()
    assert list(tmp_path.glob(".dead*/weights"))
    with atomic(tmp_path / "live") as scratch:
        scratch.write_text("whole")
        next_command(tmp_path / "another")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".draft.partial", "live"]
