"""How a backbone reads text: what its settings leave to the model, and the encoder that follows."""

from dataclasses import replace
from typing import Any

from hetrlhf.models.config import BackboneConfig
from hetrlhf.runtime import pretrained
from hetrlhf.runtime.config import TEMPLATE_SETTINGS
from hetrlhf.runtime.model_files import classifies
from hetrlhf.runtime.sentence_model import sentence_model
from hetrlhf.runtime.tokens import ApartEncoder, ClassifierEncoder, TextEncoder

EXPORTED_READING = "hetrlhf_reading"
"""The entry in an exported reward's config that holds these settings of its run."""
EXPORTED_SETTINGS = ("read_prompt", "template_replies", "as_chat")


def settled(config: BackboneConfig, model: Any, tokenizer: Any, causal: bool) -> BackboneConfig:
    """`config`, with all that it leaves to the model filled in. `keep_head` says if there is a head."""
    own = None if config.as_format_1 else sentence_model(model.name_or_path, config.revision, config.pooling)
    if config.keep_head and causal:
        config = _as_it_was_trained(config, model.config, tokenizer)
    frozen, longest = config.frozen == 1, pretrained.longest_input(model, tokenizer)
    reading: Any = config.read_prompt
    if reading is None:
        # A cross-encoder was trained to read the two together.
        crosses = config.keep_head or (classifies(model.config.architectures) and not config.as_format_1)
        embeds = frozen and (own is not None or not (causal or crosses))
        reading = True if not embeds else False if config.as_format_1 else "apart"
    # A model that trains can learn to read more than its makers gave it.
    limit = own.max_length if own and frozen else None
    usual: Any = "last" if causal and (config.keep_head or not frozen) else "mean"
    return replace(
        config,
        max_length=min(config.max_length, longest, limit or longest),
        pooling=own.pooling if own else config.pooling or usual,
        read_prompt=reading,
        prefix=(own.prefix if own else "") if config.prefix is None else config.prefix,
        as_chat=config.as_chat if config.keep_head and causal else None,
    )


def text_encoder(config: BackboneConfig, model: Any, tokenizer: Any, causal: bool) -> TextEncoder:
    """For `settled` settings."""
    shared: dict[str, Any] = {"cache_gb": config.cache_gb, "prefix": config.prefix}
    if config.read_prompt == "apart":
        return ApartEncoder(tokenizer, config.max_length, **shared)
    shared |= {name: getattr(config, name) for name in TEMPLATE_SETTINGS}
    if config.as_chat is not None and config.read_prompt:
        padding = model.config.pad_token_id
        return ClassifierEncoder(tokenizer, config.max_length, config.as_chat, padding, **shared)
    shared |= {"read_prompt": config.read_prompt, "paired": not config.as_format_1}
    return TextEncoder(tokenizer, config.max_length, causal=causal, **shared)


def _as_it_was_trained(config: BackboneConfig, saved: Any, tokenizer: Any) -> BackboneConfig:
    """A reward that we exported reads as its run did. Any other causal one reads as its makers feed it."""
    if hasattr(saved, "reward_offset"):
        # The first release wrote no settings.
        own = getattr(saved, EXPORTED_READING, None) or {"template_replies": False}
    else:
        own = {"as_chat": tokenizer.chat_template is not None}
    return replace(
        config,
        read_prompt=own.get("read_prompt") if config.read_prompt is None else config.read_prompt,
        as_chat=own.get("as_chat") if config.as_chat is None else config.as_chat,
        template_replies=config.template_replies and own.get("template_replies", True),
    )
