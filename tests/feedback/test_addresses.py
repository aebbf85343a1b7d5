"""Tables at addresses, on a server of the test's own that asks for a password and a key."""

import base64
import functools
import http.server
import logging
import stat
import tempfile
import threading
from pathlib import Path

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest

from hetrlhf import InputError
from hetrlhf.addresses import public_name
from hetrlhf.cli.main import main
from hetrlhf.feedback.io import tldr
from hetrlhf.feedback.read import read_feedback
from tests.feedback.test_tldr import RECORDS
from tests.tiny import simulated_rows, write_rows

pytestmark = pytest.mark.short_chains(most=20)


class Guarded(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        login = "Basic " + base64.b64encode(b"ann:SECRET@1").decode()
        if self.headers["Authorization"] == login and self.path.endswith("?key=SECRET2"):
            return super().send_head()
        return self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_rows(folder / "votes.jsonl", simulated_rows(None, prompts=30))
    handler = functools.partial(Guarded, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://ann:SECRET%401@127.0.0.1:{server.server_port}/votes.jsonl?key=SECRET2"
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "public"),
    [
        ("https://ann:p@ss@host:81/a.csv?to=a@b&key=k#k", "https://host:81/a.csv"),
        ("https://ann:a/b?c#d@host/a.csv", "https://host/a.csv"),
        ("https://token@host/a.csv", "https://host/a.csv"),
        ("https://host:81?to=a@b&key=k", "https://host:81"),
        ("zip://a.csv::s3://id:key@bucket/a.zip", "zip://a.csv::s3://bucket/a.zip"),
        (str(Path("https://ann:pw@host/a.csv?key=k")), "https:/host/a.csv"),
        ("hf://datasets/owner/name@v2/a.csv", "hf://datasets/owner/name@v2/a.csv"),
        ("C:/votes/me@work #2?.csv", "C:/votes/me@work #2?.csv"),
    ],
)
def test_a_public_name(name, public):
    assert public_name(name) == public


def test_no_secret_reaches_a_file_a_name_or_a_message(
    address, tiny_model, tmp_path, empty_cache, monkeypatch, capsys, caplog
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    caplog.set_level(logging.DEBUG)
    backbone = tiny_model("bert")
    fit = ["fit", "--config=conf/reward/pooled.yaml", f"--model.backbone.name={backbone}", "--run_dir=run"]
    Path("plan.yaml").write_text(
        "{experiment: 1, title: T, data: x, seeds: [0], in_process: true, variants: {N: {}}, "
        f"reward: {{config: conf/reward/pooled.yaml}}, backbones: {{tiny: {{name: {backbone}}}}}}}"
    )
    for status, arguments in (
        (0, [*fit, "--data.path", address]),
        (0, [*fit, "--data.path", address, "--resume"]),
        (0, ["compare", address, "--backbone", backbone, "--out", "compared"]),
        (0, ["experiment", "plan.yaml", f"--set=data={address}", "--out", "experiment"]),
        (2, ["score", "run", address + "wrong", "--out", "scores"]),
        (2, ["score", "run", address.replace("votes", "absent"), "--out", "scores"]),
        (2, ["score", "run", address.replace("jsonl", "xlsx"), "--out", "scores"]),
        (2, ["score", "run", address.replace("http", "htp"), "--out", "scores"]),
        (2, ["score", address, "run", "--out", "scores"]),
        (2, ["score", "run", address, "--out", address]),
        (2, ["export", "run", "--out", address]),
        (2, ["score", "run", address, "--columns", address.replace("jsonl?key=SECRET2", "yaml"), "--out=s"]),
        (2, ["pool", address, "--alpha=0", "--out", "scores"]),
        (2, ["fit", address]),
        (2, [*fit, "--data", address]),
        (2, [address]),
    ):
        assert main(arguments) == status
    said = "".join(capsys.readouterr()) + caplog.text
    assert "/votes.jsonl" in said and "SECRET" not in said
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"SECRET" in path.read_bytes() + bytes(path)] == []
    assert [path for path in files if b'"rejected": ' in path.read_bytes()] == []
    assert "/votes.jsonl" in Path("run/config.yaml").read_text()


def test_a_release_is_kept_in_private_and_opens_offline(address, empty_cache, monkeypatch):
    monkeypatch.setitem(tldr.RELEASES, "openai-originals:axis", [address])
    online = read_feedback("openai-originals:axis")
    monkeypatch.setattr(Guarded, "send_head", lambda own: own.send_error(503))
    with pytest.raises(InputError, match="cannot be downloaded"):
        read_feedback(address)
    assert read_feedback("openai-originals:axis").responses == online.responses
    kept = [empty_cache / "downloads", *(empty_cache / "downloads").iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in kept] == [0o700, 0o600]


def test_tldr_opens_offline_from_the_hub_s_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "datasets--openai--summarize_from_feedback", "c" * 40
    (repository / "refs/refs/convert").mkdir(parents=True)
    (repository / "refs/refs/convert/parquet").write_text(commit)
    for split, record in zip(("train", "validation"), RECORDS, strict=True):
        (folder := repository / "snapshots" / commit / "comparisons" / split).mkdir(parents=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), folder / "0000.parquet")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert read_feedback("openai/summarize_from_feedback").annotators == ["w1", "w2"]
    with pytest.raises(InputError, match="cannot be downloaded"):
        read_feedback("openai/summarize_from_feedback:axis")


def test_a_key_with_a_space_stays_out_of_an_error(address):
    with pytest.raises(InputError, match="cannot be downloaded") as refusal:
        read_feedback(address.replace("votes", "absent") + "&note=two words")
    assert "words" not in str(refusal.value)
