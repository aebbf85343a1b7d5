"""`hetrlhf.export`."""

from pathlib import Path

from hetrlhf.files import atomic, require_unused
from hetrlhf.runs.manifest import read_manifest


def export(run: str | Path, out: str | Path, *, member: str | None = None) -> Path:
    """Write a folder that plain transformers loads, with its tokenizer, chat template and model card."""
    read_manifest(run)
    require_unused(out)
    from hetrlhf.runs.export_reward import export_reward
    from hetrlhf.runs.folder import load

    with atomic(out) as folder:
        export_reward(load(run, device="cpu"), member, folder)
    return Path(out)
