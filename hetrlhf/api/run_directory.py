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
from hetrlhf.files import atomic, require_unused

CONFIG = "config.yaml"
METRICS = "metrics.json"
LAST_CHECKPOINT = Path("checkpoints/last.ckpt")
STAGING = ".saving"
_LOCK = ".lock"
_LEFTOVERS = (".*.partial", f"{LAST_CHECKPOINT.parent}/.*.partial", STAGING)
# Settings about the machine may change on resuming. So may the Trainer's, unless they say what an epoch is.
MACHINE_SETTINGS = ("cache_gb", "pass_tokens", "held_tokens", "activation_checkpointing", "trust_remote_code")
_FIXED = re.compile(
    rf"seed_|data\.(?!path$)|model\.(?!backbone\.({'|'.join(MACHINE_SETTINGS)})$)"
    r"|trainer\.(limit_train_batches|overfit_batches|fast_dev_run)"
)


def require_writable(run_dir: Path, config: str, resume: bool) -> None:
    """The folder must be unused or, to resume, hold this same experiment."""
    if not (resume and (run_dir / CONFIG).exists()):
        if run_dir.is_file() or {*run_dir.glob("*")} - {
            run_dir / _LOCK,
            *run_dir.glob(f".{CONFIG}.*.partial"),
        }:
            require_unused(run_dir)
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
        require_writable(run_dir, config, resume)
        for path in [path for pattern in _LEFTOVERS for path in run_dir.glob(pattern)]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        with atomic(run_dir / CONFIG) as scratch:
            scratch.write_text(config, "utf-8")
        yield
        (run_dir / _LOCK).unlink(missing_ok=True)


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
