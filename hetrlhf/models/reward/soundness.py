"""Refusing a head that would give wrong scores once it is adapted or saved."""

import copy
import json

import torch

from hetrlhf.errors import InputError
from hetrlhf.models.head import Head
from hetrlhf.models.representation import Representation
from hetrlhf.models.storable import described, rebuilt


@torch.no_grad()
def require_sound(head: Head, items: Representation, members: int) -> None:
    """`items` are a few to try it on."""
    name, table, head = type(head).__name__, head.weights(), copy.deepcopy(head).eval()
    if table.ndim != 2 or len(table) != members + 1:
        raise InputError(
            f"{name}.weights() must be [members + 1, k], with the population's last; for {members} members "
            f"it is {list(table.shape)}. `with_population` appends their mean"
        )
    item, member = torch.arange(len(items))[:, None], torch.arange(members + 1)[:: members // 8 + 1]
    scores = head(items, item, member)
    if not scores.isfinite().all():
        raise InputError(f"{name} gives scores that are not finite")
    if not head.scorer(items).scores(table.flip(0), item, members - member).allclose(scores, 1e-3, 1e-4):
        raise InputError(
            f"{name}.forward must not be random, and may read a member only through weights()[member]"
        )
    try:
        again = rebuilt(json.loads(json.dumps(described(head)))).take_tensors(head.state_dict()).eval()
        if not again(items, item, member).allclose(scores, 1e-3, 1e-4):
            raise ValueError("its scores would change")
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot be saved: {error}. Its constructor's arguments must be JSON values, and all "
            "that it learns must be in parameters or buffers that the constructor registers"
        ) from None
