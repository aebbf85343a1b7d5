"""How a sentence-transformers model says that it should be read."""

from dataclasses import dataclass
from functools import partial

from hetrlhf.errors import InputError
from hetrlhf.runtime.config import Pooling
from hetrlhf.runtime.model_files import model_settings

# By the `pooling_mode` of newer folders; older ones have a flag for each, such as pooling_mode_cls_token.
_POOLINGS: dict[str, Pooling] = {"cls": "first", "lasttoken": "last", "max": "max", "mean": "mean"}


@dataclass(frozen=True)
class SentenceModel:
    pooling: Pooling
    max_length: int | None
    prefix: str


def sentence_model(name: str, revision: str | None, wanted: Pooling | None) -> SentenceModel | None:
    """None for any other model. A `wanted` pooling takes the place of its own."""
    settings = partial(model_settings, name, revision=revision)
    folders = [module["path"] for module in settings("modules.json") if module["type"].endswith("Pooling")]
    if not folders:
        return None
    pooling, own = settings(f"{folders[0]}/config.json"), settings("config_sentence_transformers.json")
    flagged = [flag.split("_")[2] for flag, on in pooling.items() if flag.startswith("pooling_mode_") and on]
    mode = pooling.get("pooling_mode") or " and ".join(flagged) or "mean"
    if not (chosen := wanted or _POOLINGS.get(str(mode))):
        raise InputError(f"backbone {name}: it pools by {mode}; set pooling to first, last, max or mean")
    prefix = (own.get("prompts") or {}).get(own.get("default_prompt_name"), "")
    return SentenceModel(chosen, settings("sentence_bert_config.json").get("max_seq_length"), prefix)
