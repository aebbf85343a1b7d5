"""Ways to get each sample's next state, fastest first. A decoder's rows are prompts x samples."""

import inspect
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from hetrlhf.runtime.attention import tiled_attention
from hetrlhf.runtime.devices import exact_float32
from hetrlhf.runtime.packing import ALIGNMENT, Pack, make_packs
from hetrlhf.runtime.passes import Passes, Shortcuts
from hetrlhf.runtime.tokens import Tokens, count, to_bytes, to_ids
from hetrlhf.runtime.verify import agree

_RECORDING, _STEPPING = "hetrlhf_recording", "hetrlhf_stepping"
_GROWTH = 16  # samples' keys grow by this many at a time, since CPU kernels are compiled for each shape


class Decoder:
    """Runs each whole text again for every token. Any model can, so it is what the others are checked by."""

    def __init__(self, passes: Passes, prompts: list[bytes], samples: int) -> None:
        self.passes, self.prompts, self.samples = passes, prompts, samples
        self.device = passes.model.device
        self.lengths = torch.tensor([count(prompt) for prompt in prompts], device=self.device)
        self.step = 0

    def start(self, shortcuts: Shortcuts, pass_tokens: int) -> Tensor:
        """The state after each prompt: [prompts, width]."""
        self._texts = [prompt for prompt in self.prompts for _ in range(self.samples)]
        return self._last_states(self.prompts)

    def advance(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """The state after one more token in these rows: [n] twice -> [n, width]. Rows only ever drop out."""
        for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
            self._texts[row] += to_bytes([token])
        return self._last_states([self._texts[row] for row in rows.tolist()])

    def _last_states(self, texts: list[bytes]) -> Tensor:
        pack = Pack([Tokens(b"", text) for text in texts], packed=False)
        return self.passes.top(pack, Shortcuts(), pack.last_positions().to(self.device))


class StockDecoder(Decoder):
    """transformers' own cache: a prompt is encoded once, and its keys are copied for each sample."""

    def start(self, shortcuts: Shortcuts, pass_tokens: int) -> Tensor:
        rows = [torch.tensor(to_ids(prompt)).long() for prompt in self.prompts]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").to(self.device)
        self._mask = (torch.arange(ids.shape[1], device=self.device).flip(0) < self.lengths[:, None]).long()
        self._cache = transformers.DynamicCache(config=self.passes.model.config)
        states = self._run(ids)
        self._rows = torch.arange(len(self.prompts) * self.samples, device=self.device)
        self._keep(self._rows // self.samples)
        return states

    def advance(self, rows: Tensor, tokens: Tensor) -> Tensor:
        if len(rows) < len(self._rows):
            self._keep(torch.searchsorted(self._rows, rows))
            self._rows = rows
        self._mask = nn.functional.pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None])

    def _keep(self, index: Tensor) -> None:
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]

    def _run(self, ids: Tensor) -> Tensor:
        takes = inspect.signature(self.passes.model.forward).parameters
        inputs = {"cache" if "cache" in takes else "past_key_values": self._cache}
        if "position_ids" in takes:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return self.passes.run(input_ids=ids, attention_mask=self._mask, use_cache=True, **inputs)[
            :, -1
        ].float()


class SharedPromptDecoder(Decoder):
    """A prompt's keys are stored once, and all its samples attend to them in one product."""

    def start(self, shortcuts: Shortcuts, pass_tokens: int) -> Tensor:
        longest = -(-int(self.lengths.max()) // ALIGNMENT) * ALIGNMENT
        self._shared: dict[int, Tensor] = {}  # by layer: [2, prompts, key heads, longest, d]
        self._own: dict[int, Tensor] = {}  # by layer: [2, rows, key heads, steps, d]
        states: dict[bytes, Tensor] = {}
        for pack in make_packs([Tokens(b"", prompt) for prompt in self.prompts], pass_tokens, packed=True):
            keys: dict[int, Tensor] = {}
            read = pack.last_positions().to(self.device)
            last = self.passes.top(pack, shortcuts, read, backend=_RECORDING, hetrlhf_keys=keys)
            path_of = {item.response: path for item, path in zip(pack.items, pack.paths, strict=True)}
            states |= dict(zip(path_of, last, strict=True))
            own = {at: path_of[prompt] for at, prompt in enumerate(self.prompts) if prompt in path_of}
            places = [
                np.stack([np.full(len(path), at), np.arange(len(path)), path]) for at, path in own.items()
            ]
            prompt, place, source = torch.from_numpy(np.concatenate(places, 1)).to(self.device)
            for layer, both in keys.items():
                if layer not in self._shared:
                    self._shared[layer] = both.new_zeros(
                        2, len(self.prompts), both.shape[1], longest, both.shape[3]
                    )
                self._shared[layer].transpose(1, 2)[:, :, prompt, place] = both[:, :, source]
        self._padding = torch.arange(longest, device=self.device) >= self.lengths[:, None]
        return torch.stack([states[prompt] for prompt in self.prompts])

    def advance(self, rows: Tensor, tokens: Tensor) -> Tensor:
        self._rows = rows
        ahead = torch.arange((self.step // _GROWTH + 1) * _GROWTH, device=self.device) > self.step
        hidden = torch.cat([self._padding, ahead.expand(len(self.prompts), -1)], 1)
        self._mask = torch.where(hidden, -torch.inf, 0)[:, None, None].to(self.passes.dtype)
        states = self.passes.run(
            backend=_STEPPING,
            input_ids=tokens[:, None],
            position_ids=(self.lengths[rows // self.samples] + self.step)[:, None],
            attention_mask=self._mask.new_zeros(len(rows), 1, 1, 1),  # so that the model builds none
            hetrlhf_decoder=self,
        )
        self.step += 1
        return states[:, 0].float()

    def attend(self, layer: int, query: Tensor, new: Tensor, scale: float) -> Tensor:
        """[n, heads, d], and the new keys and values [2, n, key heads, d] -> [n, heads, d]."""
        shared, samples = self._shared[layer], self.samples
        _, prompts, key_heads, longest, width = shared.shape
        if self.step % _GROWTH == 0:
            fresh = shared.new_zeros(2, prompts * samples, key_heads, _GROWTH, width)
            self._own[layer] = torch.cat([self._own[layer], fresh], 3) if self.step else fresh
        own = self._own[layer]
        own[:, :, :, self.step].index_copy_(1, self._rows, new.to(own))
        queries = own.new_zeros(prompts * samples, *query.shape[1:]).index_copy_(
            0, self._rows, (query * scale).to(own)
        )
        queries = queries.unflatten(1, (key_heads, -1))

        def by_prompt(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (prompts, samples)).transpose(1, 2).flatten(2, 3)

        def by_row(grouped: Tensor) -> Tensor:
            return grouped.unflatten(2, (samples, -1)).transpose(1, 2).flatten(0, 1)

        logits = torch.cat([by_prompt(queries) @ shared[0].mT, by_prompt(queries @ own[0].mT)], -1)
        on_prompt, on_own = logits.add_(self._mask).softmax(-1).to(own).split([longest, own.shape[3]], -1)
        return (by_row(on_prompt @ shared[1]) + by_row(on_own) @ own[1]).flatten(1, 2)[self._rows]


DECODERS = (SharedPromptDecoder, StockDecoder, Decoder)


def _recording(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    options["hetrlhf_keys"][module.layer_idx] = torch.cat([key, value]).to(attention_mask.dtype)
    return tiled_attention(module, query, key, value, attention_mask, **options)


def _stepping(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    new = torch.stack([key[:, :, 0], value[:, :, 0]])
    return options["hetrlhf_decoder"].attend(module.layer_idx, query[:, :, 0], new, scale)[:, None], None


transformers.AttentionInterface.register(_RECORDING, _recording)
transformers.AttentionInterface.register(_STEPPING, _stepping)


@torch.no_grad()
@exact_float32()
def exact_decoders(passes: Passes, shortcuts: Shortcuts) -> list[bool]:
    """Which of `DECODERS` give the plain pass's states on this model in float32."""

    def states(kind: type[Decoder]) -> Tensor:
        decoder = kind(passes, [to_bytes([5, 6, 7, 8, 9]), to_bytes([5, 11])], samples=2)
        found = [decoder.start(shortcuts, 1024)]
        for rows in ([0, 1, 2, 3], [1, 2]):
            found.append(
                decoder.advance(*torch.tensor([rows, [12 + row for row in rows]], device=decoder.device))
            )
        return torch.cat(found)

    def exact(kind: type[Decoder]) -> bool:
        try:
            return agree(states(kind), expected)
        except Exception:  # an architecture may refuse a cache in any way at all
            return False

    expected = states(Decoder)
    return [shortcuts.tiled and exact(SharedPromptDecoder), exact(StockDecoder), True]
