"""Who may write into a run folder, and what a killed run leaves behind in it."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import yaml

from hetrlhf.api.arguments import flattened
from hetrlhf.errors import InputError
from hetrlhf.files import atomic, remove_abandoned, require_unused, require_writable

CONFIG = "config.yaml"
METRICS = "metrics.json"
LAST_CHECKPOINT = Path("checkpoints/last.ckpt")
STAGING = ".saving"
_LOCK = ".lock"
# Settings about the machine may change on resuming. So may the Trainer's, unless they say what an epoch is.
MACHINE_SETTINGS = ("cache_gb", "pass_tokens", "held_tokens", "activation_checkpointing", "trust_remote_code")
# An anchor is a running mean, whose samples may come in any number at a time. The checkpoint's digests
# judge a revision, so that one can be pinned after the hub has moved on.
_FIXED = re.compile(
    rf"seed_|data\.(?!path$)|model\.(?!reward\.anchor_samples$|backbone\.(revision|{'|'.join(MACHINE_SETTINGS)})$)"
    r"|trainer\.(limit_train_batches|overfit_batches|fast_dev_run)"
)


def require_available(run_dir: Path, config: str, resume: bool) -> None:
    """The folder must be unused or, to resume, hold this same experiment."""
    require_writable(run_dir)
    if not (resume and (run_dir / CONFIG).exists()):
        require_unused(run_dir, ignored=[_LOCK])
        return
    _require_same_experiment(run_dir / CONFIG, config)
    if (run_dir / METRICS).exists() and not (run_dir / LAST_CHECKPOINT).exists():
        raise InputError(
            f"{run_dir} is finished and has no checkpoint to go on from; it is never overwritten, so choose "
            "another folder"
        )


@contextmanager
def claimed(run_dir: Path, config: str, resume: bool) -> Iterator[None]:
    """Hold the folder against other runs. The operating system lets go if this one is killed."""
    run_dir.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(run_dir / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"{run_dir}: another run is writing into it, and holds its {_LOCK}") from None
    with lock:
        require_available(run_dir, config, resume)
        shutil.rmtree(run_dir / STAGING, ignore_errors=True)
        remove_abandoned(run_dir / LAST_CHECKPOINT.parent)
        try:
            with _configured(run_dir, config):
                yield
        finally:
            (run_dir / _LOCK).unlink(missing_ok=True)


@contextmanager
def _configured(run_dir: Path, config: str) -> Iterator[None]:
    """Write the config. A resumed run that is refused before it has saved anything keeps its old one."""

    def write(text: bytes) -> None:
        with atomic(run_dir / CONFIG) as scratch:
            scratch.write_bytes(text)

    def saved() -> list[int]:
        return [path.stat().st_mtime_ns for path in run_dir.glob(LAST_CHECKPOINT.as_posix())]

    before = saved()
    old = (run_dir / CONFIG).read_bytes() if before else None
    write(config.encode())
    try:
        yield
    except InputError:
        if old and saved() == before:
            write(old)
        raise


def _require_same_experiment(saved: Path, config: str) -> None:
    try:
        before = flattened(dict(yaml.safe_load(saved.read_bytes())))
    except (yaml.YAMLError, TypeError, ValueError):
        raise InputError(f"cannot resume: {saved} is damaged") from None
    now = flattened(yaml.safe_load(config))
    for name in sorted(before.keys() & now.keys()):
        if _FIXED.match(name) and before[name] != now[name]:
            raise InputError(
                f"cannot resume {saved.parent}: {name} was {before[name]}, and is now {now[name]}"
            )
