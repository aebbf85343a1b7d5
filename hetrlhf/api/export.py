"""`hetrlhf.export`."""

from pathlib import Path

from hetrlhf.errors import InputError
from hetrlhf.files import atomic, require_unused
from hetrlhf.models.members import find_member
from hetrlhf.runs.manifest import read_manifest


def export(run: str | Path, out: str | Path, *, member: str | None = None, adapter: bool = False) -> Path:
    """Write a folder that plain transformers loads, with its tokenizer, chat template and model card.

    A reward becomes a sequence classifier. A policy becomes a causal language model or, with `adapter`, a
    peft adapter. `member` is an annotator, a cluster or an axis, and is needed where the run has several.
    A name that could be either is written `cluster:1` or `annotator:1`.
    """
    manifest, out = read_manifest(run, expected=None), Path(out)
    require_unused(out)
    if manifest.get("checkpoint"):
        raise InputError(f"{run}: it is not a run, and transformers loads it as it is")
    if adapter and manifest["type"] == "reward":
        raise InputError(f"{run}: only a policy exports as an adapter, and this is a reward run")
    from hetrlhf.runs.export_reward import export_reward, require_expressible
    from hetrlhf.runs.folder import load

    try:
        if manifest["type"] == "reward":
            require_expressible(manifest)
        index = find_member(member, manifest["members"], manifest["annotators"])
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{run}: the run folder is damaged: its manifest fails at {error}") from None
    model = load(run, device="cpu")
    with atomic(out) as folder:
        if manifest["type"] == "reward":
            export_reward(model, index, folder)
        else:
            from hetrlhf.runs.export_policy import export_adapter, export_merged  # loads peft

            if adapter:
                export_adapter(model, index, folder, out)
            else:
                export_merged(model, index, folder)
    return out
