"""The start-up check: a shortcut is used only if it gives the plain pass's answer on this model."""

from dataclasses import replace

import torch
from torch import Tensor

from hetrlhf.runtime.devices import exact_float32
from hetrlhf.runtime.packing import Pack
from hetrlhf.runtime.passes import Passes, Shortcuts
from hetrlhf.runtime.tokens import Tokens, to_bytes

_TOLERANCE = 1e-4
_ROUNDING_TOLERANCE = 0.06  # in bfloat16, SmolLM2 and MiniLM are off by 0.01, and pythia-70m by 0.16
# Attention limits that act on a token's place in the row, which a short probe would not reach.
_ROW_WINDOWS = ("window_size", "attention_chunk_size")


@torch.no_grad()
@exact_float32()
def is_causal(passes: Passes) -> bool:
    """Whether a token's state ignores what follows it."""
    pack = Pack([Tokens(b"", to_bytes([5, 6, last])) for last in (7, 8)], packed=False)
    return agree(*passes.top(pack, Shortcuts(), torch.tensor([0, 3])))


@torch.no_grad()
@exact_float32()
def safe_shortcuts(passes: Passes, wanted: Shortcuts, depth: int, causal: bool) -> Shortcuts:
    """The `wanted` shortcuts that are exact in float32; `depth` is the number of frozen layers."""
    if not passes.layers or wanted == Shortcuts():
        return Shortcuts()
    config = passes.model.config
    if not causal or any(getattr(config, name, None) for name in _ROW_WINDOWS):
        possible = replace(wanted, packed=False, tiled=False)
    else:
        possible = wanted
    ids = torch.randint(5, config.vocab_size, (24,), generator=torch.Generator().manual_seed(0)).tolist()
    prompts = [to_bytes(ids[:5]), to_bytes(ids[:2] + ids[5:10])]
    items = [Tokens(prompts[at // 2], to_bytes(ids[12 + 3 * at : 15 + 3 * at])) for at in range(4)]
    expected = _last_states(passes, items, Shortcuts(), depth)

    def exact(shortcuts: Shortcuts) -> bool:
        try:
            return agree(_last_states(passes, items, shortcuts, depth), expected)
        except Exception:  # an architecture may refuse a shortcut in any way at all
            return False

    safe = possible
    if not exact(safe):
        safe = Shortcuts()
        for name in ("packed", "tiled", "resumed", "thinned"):
            if getattr(possible, name) and exact(candidate := replace(safe, **{name: True})):
                safe = candidate
    return safe


@torch.no_grad()
def is_faithful(passes: Passes, wanted: torch.dtype, longest: int) -> bool:
    """Whether rounding to `wanted` keeps what tells one token's state from another's."""
    length, vocabulary = min(64, longest), min(passes.model.config.vocab_size, 2000)
    ids = torch.randint(5, vocabulary, (length,), generator=torch.Generator().manual_seed(0))
    pack = Pack([Tokens(b"", to_bytes(ids.tolist()))], packed=False)
    read, states = torch.arange(length // 2, length, device=passes.model.device), []
    for dtype in (wanted, torch.float32):
        passes.dtype = dtype
        own = passes.top(pack, Shortcuts(), read)
        states.append(own - own.mean(0))
    return bool((states[0] - states[1]).norm() <= _ROUNDING_TOLERANCE * states[1].norm())


def _last_states(passes: Passes, items: list[Tokens], shortcuts: Shortcuts, depth: int) -> Tensor:
    pack = Pack(items, shortcuts.packed)
    read = pack.last_positions().to(passes.model.device)
    trunk = passes.trunk(pack, depth, shortcuts) if shortcuts.resumed else None
    return passes.top(pack, shortcuts, read, trunk, depth)


def agree(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())
