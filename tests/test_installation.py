"""Real installs outside the checkout. They see this environment's libraries, and so download none."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.tiny import simulated_rows, write_rows

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that a build needs, as they are now, in a git repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "setup.cfg", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("hetrlhf", "conf"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*author, "commit", "--no-verify", "-m", "Copy"]):
        run("git", *step, cwd=folder)
    return folder


def install(requirement, folder):
    """Into a new environment; returns the package's folder there."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    # A folder named by a .pth file has its own .pth files ignored, and so the editable checkout too.
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin/python"
    run(python, "-m", "pip", "install", "--ignore-installed", *OFFLINE, requirement, cwd=folder)
    assert run(python, "-c", "import hetrlhf; print(hetrlhf.__file__)", cwd=folder).startswith(str(packages))
    return packages / "hetrlhf"


def contents(folder, pattern="**/*.*"):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.glob(pattern) if path.suffix != ".pyc"
    }


def test_a_wheel_and_a_git_url_install_the_same_files_and_the_commands_run(repository, tiny_model, tmp_path):
    assert [path for path in repository.rglob("*") if path.is_symlink()] == []  # Windows checks out no links
    source = contents(repository / "hetrlhf") | contents(repository, "conf/**/*.*")
    assert contents(install(f"git+{repository.as_uri()}", tmp_path / "git")) == source
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, repository, cwd=tmp_path)
    assert contents(install(next(tmp_path.glob("hetrlhf-*.whl")), tmp_path / "wheel")) == source

    backbone = tiny_model("bert")
    quickstart = ["fit", "--config", "conf/quickstart.yaml", "--model.backbone.name", backbone]
    assert "Saved to lightning_logs" in run("git/bin/hetrlhf", *quickstart, cwd=tmp_path)
    votes = write_rows(tmp_path / "votes.jsonl", simulated_rows(None, annotators=8, labels=60, noise=0.1))
    run("wheel/bin/hetrlhf", "compare", votes, "--backbone", backbone, "--out", "compared", cwd=tmp_path)
    assert json.loads((tmp_path / "compared/results.json").read_text())["heterogeneous"] is True
    assert (tmp_path / "compared/report.html").stat().st_size > 10_000
