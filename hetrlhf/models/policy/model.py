"""One or several policies on one causal language model, beside the reference that they started from."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hetrlhf.feedback.records import group_indices
from hetrlhf.models.config import BackboneConfig
from hetrlhf.models.members import EVERYONE
from hetrlhf.models.policy import verify, vocabulary
from hetrlhf.models.policy.decoders import DECODERS, exact_decoders
from hetrlhf.models.policy.text import PolicyText
from hetrlhf.runtime import pretrained
from hetrlhf.runtime.cache import StateCache
from hetrlhf.runtime.packed_model import Job, PackedModel
from hetrlhf.runtime.packing import Pack
from hetrlhf.runtime.passes import Passes
from hetrlhf.runtime.tokens import Tokens, count, to_ids

REFERENCE = -1
"""The member that stands for the policy before training."""
DEFAULT_LORA_RANK = 16

Critic = Callable[[Tensor], Tensor]
"""From final states [tokens, width] to values [tokens]."""


class Request(NamedTuple):
    """Items whose tokens are wanted under one member's policy."""

    items: Sequence[Tokens]
    member: int = 0
    critic: Critic | None = None


class Policy(PackedModel):
    """What `hetrlhf.load` returns for a policy run.

    Several policies are LoRA adapters, and then the reference is the model with none. Otherwise the
    reference is a frozen copy of the parts that train, and shares the rest.

    Args:
        members: the policies' names.
        annotators: the member that serves each annotator seen in training.
        temperature: what logits are divided by in training, and by default in sampling.
    """

    text: PolicyText
    trained: np.ndarray | None = None
    """Hashes of the training prompts, if they were kept."""
    beta = 1.0
    """The scale of its implicit reward."""
    mixes_members = False
    """Whether one batch of samples may be for several members."""

    def __init__(
        self,
        config: BackboneConfig,
        members: Sequence[str] = (EVERYONE,),
        annotators: dict[str, int] | None = None,
        temperature: float = 1.0,
    ) -> None:
        model, tokenizer = pretrained.load_pretrained(
            config.name, True, config.trust_remote_code, config.revision, config.tokenizer
        )
        super().__init__(model)
        self.members, self.annotators, self.temperature = list(members), annotators or {}, temperature
        self.config = replace(
            config,
            max_length=min(config.max_length, pretrained.longest_input(model, tokenizer)),
            lora_rank=config.lora_rank or (DEFAULT_LORA_RANK if len(members) > 1 else 0),
        )
        verify.require_plain_language_model(model, self.passes, config.name)
        self.text = PolicyText(tokenizer, self.config, model.generation_config.eos_token_id)
        self.reference: Any = None
        self._arrange(causal=True, thinned=True, adapters=len(members))
        exact = self._remembered(
            ("decoders", self.shortcuts), partial(exact_decoders, self.passes, self.shortcuts)
        )
        self.decoders = list(compress(DECODERS, exact))
        self.reference_passes = self.passes
        if not self.config.lora_rank and not self.fully_frozen:
            self._freeze_a_reference()
        self.trunks: dict[tuple[Tokens, ...], Tensor | None] | None = None
        """If set, trunks are kept here and not on disk: for samples, which no later run will see."""

    @property
    def sides(self) -> list[Passes]:
        return list(dict.fromkeys((self.passes, self.reference_passes)))

    def name_caches(self) -> None:
        _ = self.cache, self.reference_cache

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.reference is not None:
            self.reference.eval()
        return self

    def _is_faithful_in(self, wanted: torch.dtype) -> bool:
        return verify.is_faithful(self.model, self.text.tokenizer, wanted)

    def _round_to(self, dtype: torch.dtype) -> None:
        for model in filter(None, (self.model, self.reference)):
            head = model.get_output_embeddings()
            if dtype != head.weight.dtype and not head.weight.requires_grad:
                # A weight of its own, or rounding it would round the tied embeddings too.
                head.weight = nn.Parameter(head.weight.to(dtype), requires_grad=False)
        super()._round_to(dtype)
        self.__dict__.pop("reference_cache", None)

    def forward(self, items: Sequence[Tokens], member: int = 0, critic: Critic | None = None) -> Tensor:
        """Each response token's log probability, 0 past the end and in others' turns: [items, tokens, 1].

        With a `critic` there is a second column: the value of the state that the token was drawn in.
        """
        return self.read([Request(items, member, critic)])[0]

    def read(self, requests: Sequence[Request]) -> list[Tensor]:
        """`forward` for each request. Without gradients, their passes run side by side."""
        found: list[dict[Tokens, Tensor]] = [{} for _ in requests]
        for passes in reversed(self.sides):
            owned = [
                (own, Job(pack, partial(self._tokens_of, request)))
                for own, request in zip(found, requests, strict=True)
                if self.side(request.member)[1] is passes
                for pack in self._packs(request.items)
            ]
            results = self._run([job for _, job in owned], passes)
            for (own, job), result in zip(owned, results, strict=True):
                lengths = [count(item.response) for item in job.pack.items]
                own.update(zip(job.pack.items, result.split(lengths), strict=True))
        nothing = torch.zeros(0, 0, 1, device=self.model.device)
        return [
            pad_sequence([own[item] for item in request.items], batch_first=True) if own else nothing
            for own, request in zip(found, requests, strict=True)
        ]

    def side(self, member: int) -> tuple[Any, Passes]:
        """The language model that plays this member, and what runs it."""
        copied = member == REFERENCE and self.reference is not None
        return (self.reference, self.reference_passes) if copied else (self.model, self.passes)

    def select(self, passes: Passes, member: Any) -> None:
        """Switch `passes`, which is one of this member's `side`, to its adapter."""
        if self.config.lora_rank:
            pretrained.select_adapter(passes.model, None if member == REFERENCE else member)

    def implicit_rewards(self, items: Sequence[Tokens], members: Tensor) -> Tensor:
        """beta log(policy / reference) of each item under its member's policy, on the CPU: [items] each."""
        groups = group_indices(members.numpy())
        requests = [Request([items[at] for at in own], int(members[own[0]])) for own in groups]
        reference, *policies = (
            own.sum((1, 2)).cpu() for own in self.read([Request(items, REFERENCE), *requests])
        )
        return self.beta * (torch.cat(policies)[np.concatenate(groups).argsort()] - reference)

    def fixed_adapter(self, member: int) -> int:
        """The LoRA adapter that is this member's policy by itself. The model may then serve nobody else."""
        return member

    @cached_property
    def reference_cache(self) -> StateCache | None:
        """Whole responses' log probabilities under the reference."""
        weights = (p for p in self.side(REFERENCE)[0].parameters() if not p.requires_grad)
        return self._cache_of(("reference", self.temperature), weights, torch.float32)

    def own_weights(self) -> dict[str, Tensor]:
        """What `save` leaves out: the adapters, or the reference's weights where the policy's differ."""
        if self.reference is None:
            return {name: weight for name, weight in self.model.named_parameters() if ".lora_" in name}
        return {name: self.reference.get_parameter(name) for name in self._trained_names}

    def save(self, folder: Path, adapter: int | None = None) -> None:
        """A stock causal language model: the trained one or, with LoRA, the reference plus `adapter`."""
        pretrained.save_pretrained(self.model, self.text.tokenizer, folder, adapter)

    def _tokens_of(self, request: Request, passes: Passes, pack: Pack, trunk: Tensor | None) -> Tensor:
        self.select(passes, request.member)
        return self._tokens(request, passes, pack, trunk)

    def _tokens(self, request: Request, passes: Passes, pack: Pack, trunk: Tensor | None) -> Tensor:
        device = self.model.device
        read, which = vocabulary.predicting_positions(pack)
        states = passes.top(pack, self.shortcuts, read.to(device), trunk, self.depth)[which.to(device)]
        targets = torch.tensor(to_ids(b"".join(item.response for item in pack.items)), device=device).long()
        model = self.side(request.member)[0]
        columns = [vocabulary.log_probabilities(model, passes, states, targets, self.temperature)]
        if any(item.others for item in pack.items):
            columns[0] = columns[0] * torch.tensor(np.concatenate([i.own() for i in pack.items])).to(device)
        return torch.stack([*columns, request.critic(states)] if request.critic else columns, -1)

    def _trunk(self, passes: Passes, pack: Pack) -> Tensor | None:
        if self.trunks is None or not self.shortcuts.resumed:
            return super()._trunk(passes, pack)
        if (key := tuple(pack.items)) not in self.trunks:
            self.trunks[key] = passes.trunk(pack, self.depth, self.shortcuts)
        return self.trunks[key]

    def _freeze_a_reference(self) -> None:
        self._trained_names = [name for name, p in self.model.named_parameters() if p.requires_grad]
        frozen = [m for m in self.model.modules() if list(m.parameters()) and not pretrained.is_trained(m)]
        # The config too: a pass chooses its attention there, for the shared layers as for the others.
        shared = {id(part): part for part in (*frozen, self.model.config)}
        self.reference, self.reference_passes = copy.deepcopy((self.model, self.passes), shared)
        self.reference.requires_grad_(False).eval()
