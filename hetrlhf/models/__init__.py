"""From text to scores: tokens, packing, backbones, the trunk cache and heads."""
