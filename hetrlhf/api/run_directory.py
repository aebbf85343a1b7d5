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
BEST_CHECKPOINT = Path("checkpoints/monitored.ckpt")  # best.ckpt is a name that users give their own
STAGING = ".saving"
_LOCK = ".lock"
# The settings that may change when a run is resumed. Those of the first kind say where it trains and not
# what it learns, so a finished run stands too. An anchor is a running mean, whose samples may come in any
# number at a time; the checkpoint's digests judge a revision, so one can be pinned after the hub moves on.
_MAY_CHANGE = re.compile(
    r"(?P<machine>run_dir|resume|checkpoint_minutes"
    r"|trainer\.(accelerator|devices|num_nodes|strategy|enable_\w+|log\w*)"
    r"|model\.backbone\.(cache_gb|pass_tokens|held_tokens|activation_checkpointing|trust_remote_code))\b"
    r"|(data\.path|model\.reward\.anchor_samples|model\.backbone\.revision)$"
    r"|trainer\.(?!limit_train_batches|overfit_batches|fast_dev_run)"
)


def may_change(setting: str, finished: bool = False) -> bool:
    """Whether a run is the same with another value of this: to resume it or, if `finished`, to reuse it."""
    found = _MAY_CHANGE.match(setting)
    return found is not None and (not finished or found["machine"] is not None)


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


def _compared(config: str | bytes) -> dict[str, object]:
    """A class goes under its setting's own name, where a run without one has null."""
    settings = flattened(dict(yaml.safe_load(config)))
    return {name.removesuffix(".class_path"): value for name, value in settings.items()}


def _require_same_experiment(saved: Path, config: str) -> None:
    try:
        before = _compared(saved.read_bytes())
    except (yaml.YAMLError, TypeError, ValueError):
        raise InputError(f"cannot resume: {saved} is damaged") from None
    now = _compared(config)
    for name in sorted(before.keys() & now.keys()):
        if before[name] != now[name] and not may_change(name):
            raise InputError(
                f"cannot resume {saved.parent}: {name} was {before[name]}, and is now {now[name]}"
            )
