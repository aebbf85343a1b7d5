"""The backbone's settings, apart from the backbone so that reading them loads no model library."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from hetrlhf.errors import InputError
from hetrlhf.feedback.records import Feedback
from hetrlhf.runtime.config import Pooling, RuntimeConfig

NO_BACKBONE = "none"
"""In place of a model's name: the table's own features are all that a head reads."""
DEPTHS = 3
"""Middle layers carry style, and the top one meaning."""


@dataclass
class BackboneConfig(RuntimeConfig):
    """The pretrained model that turns text into features.

    Args:
        pooling: over the response's tokens. By default a sentence-transformers model's own; last if a causal
            model trains or keeps its head; and otherwise mean.
        read_prompt: true reads the response after its prompt, and false alone. apart, the default on a fully
            frozen encoder other than a classifier, embeds each alone, and a long response in pieces.
        prefix: text put before each input; by default a sentence-transformers model's own.
        keep_head: a sequence classifier keeps its trained head, and the reward starts from its score.
        as_chat: a causal classifier reads a plain prompt as a user's message; by default, if it has a chat
            template.
        depths: how many evenly spaced layers a fully frozen backbone is read at, the top included. Only the
            Bayesian head reads the lower ones; by default it gets 3.
        also: further models, which stay frozen, and which the Bayesian head reads beside this one.
    """

    as_format_1: ClassVar[bool] = False

    pooling: Pooling | None = None
    read_prompt: bool | Literal["apart"] | None = None
    prefix: str | None = None
    keep_head: bool = True
    as_chat: bool | None = None
    depths: int | None = None
    also: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if str(self.name).lower() == NO_BACKBONE:
            self.name, self.frozen = NO_BACKBONE, 1
        super().__post_init__()
        if self.also and NO_BACKBONE in (self.name, *map(str.lower, self.also)):
            raise InputError("none cannot be one of several backbones")
        if self.read_prompt == "apart" and self.frozen < 1:
            raise InputError("backbone.read_prompt can be apart only if backbone.frozen is 1")
        if self.depths not in (None, 1) and (self.frozen < 1 or self.depths < 1):
            raise InputError("backbone.depths is at least 1, and can be more only if backbone.frozen is 1")

    def require_something_to_read(self, feedback: Feedback) -> None:
        if self.name == NO_BACKBONE and not feedback.features:
            raise InputError(
                "with no backbone, name the table's own numbers or vectors: --features NAME,... (in a "
                "config, data.features)"
            )


class Format1Backbone(BackboneConfig):
    """Reads text as the runs of format 1 did: with no segment ids, and no sentence-transformers settings."""

    as_format_1 = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.template_replies = self.keep_head = False
        self.depths = 1
