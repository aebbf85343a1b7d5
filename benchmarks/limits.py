"""How fast a job could be: the arithmetic that it cannot avoid, and the rate of this machine."""

import time

import torch
import transformers

from hetrlhf.runtime.products import fast_linear


def least_flops(job: str, model: str, rows: list[dict[str, str]], frozen: float, epochs: int) -> float:
    """For one epoch of a Llama: the products with weights, for each distinct prefix once.

    Attention and elementwise work count for nothing, so no program can reach this limit.
    """
    config = transformers.AutoConfig.from_pretrained(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    nodes: dict[tuple[int, int], int] = {}
    read = set()
    for row in rows:
        for side in ("chosen", "rejected"):
            prompt, response = tokenizer([row["prompt"], row[side]]).input_ids
            path = [-1]
            for token in prompt + response:
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
            read.update(path[len(prompt) : -1] if job == "dpo" else path[-1:])
    width, layers = config.hidden_size, config.num_hidden_layers
    keys = 2 * width * width * config.num_key_value_heads // config.num_attention_heads
    layer = keys + 2 * width * width + 3 * width * config.intermediate_size
    lower = int(frozen * layers)
    # Of the top layer, only keys and values are needed where nothing is read.
    trunk = 2 * len(nodes) * lower * layer
    top = 2 * (len(nodes) * ((layers - lower - 1) * layer + keys) + len(read) * (layer - keys))
    if job == "score":
        return trunk + top
    if job == "reward":
        return trunk / epochs + 3 * top
    logits = 2 * len(read) * width * config.vocab_size
    trains_head = not frozen or not config.tie_word_embeddings
    # The reference shares the frozen layers, and is needed in the first epoch alone.
    return (trunk + top + logits) / epochs + 3 * top + (2 + trains_head) * logits


def fastest_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP a second, in the best of several large products."""
    size, best = 8192 if device.type == "cuda" else 2048, 0.0
    matrix = torch.randn(size, size, device=device).to(dtype)
    for product in [torch.matmul] * 8 + [fast_linear] * 8:
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best
