"""Other people's personalised reward models, written from their papers on the public `Head` interface."""

from hetrlhf.models.peers.lore import LoRe
from hetrlhf.models.peers.pal import PAL
from hetrlhf.models.peers.vpl import VPL

__all__ = ["PAL", "VPL", "LoRe"]
