"""Parts of training that are timed alone. Each may return a remark for its row."""

import time
from typing import Any


def read_and_pack(backbone: str, data: str) -> str:
    """From the file to the passes of an epoch: all that training does to a table before the model runs."""
    import torch
    import transformers

    from hetrlhf.feedback.read import read_feedback
    from hetrlhf.models.backbone import describe
    from hetrlhf.runtime.packing import make_packs
    from hetrlhf.runtime.tokens import TextEncoder

    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
    marks = [time.perf_counter()]
    feedback = read_feedback(data)
    marks.append(time.perf_counter())
    tokens = TextEncoder(tokenizer, 1024, causal=True, read_prompt=True, cache_gb=20).encode(feedback)
    marks.append(time.perf_counter())
    describe(feedback, torch.zeros(len(tokens), 1))
    marks.append(time.perf_counter())
    make_packs(tokens, 1024, packed=True)
    marks.append(time.perf_counter())
    steps = zip(("read", "tokens", "word overlap", "pack"), marks, marks[1:], strict=False)
    return ", ".join(f"{name} {end - start:.1f}" for name, start, end in steps)


def share_of_peak(backbone: str, data: str, out: str) -> str:
    """An epoch's products with weights, over what the best square product would do in its time.

    A weight costs 2 operations a token if frozen and 6 if trained. Attention's products and padding count as
    nothing, and so does the top layer, which runs at few positions.
    """
    import lightning
    import torch

    from hetrlhf.api.configuration import Configured

    marks = []

    class Clock(lightning.Callback):
        def on_train_start(self, *_: Any) -> None:
            marks.append(time.perf_counter())

        on_train_epoch_end = on_train_start

    settings = {"data.path": data, "data.validation_share": 0}
    settings |= {"model.backbone.name": backbone, "trainer.enable_checkpointing": False, "run_dir": out}
    configured = Configured.of(["conf/reward/pooled.yaml"], settings)
    module, trainer = configured.model, configured.trainer
    trainer.callbacks.append(Clock())
    trainer.fit(module, datamodule=configured.datamodule)
    passes = module.working.backbone.passes
    weights = torch.nn.ModuleList(passes.layers[:-1]).parameters()
    a_token = sum(each.numel() * (6 if each.requires_grad else 2) for each in weights if each.ndim == 2)
    reached = a_token * module.counts["train_tokens"] / (marks[1] - marks[0]) / 1e9
    best = max(_product_rate(size, passes.dtype) for size in (1024, 2048, 4096))
    return (
        f"{reached:.0f} of {best:.0f} GFLOP/s, {reached / best:.0%}; the epoch took {marks[1] - marks[0]:.1f}"
    )


def _product_rate(size: int, dtype: Any) -> float:
    import timeit

    import torch

    matrix = torch.randn(size, size).to(dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=6)) / 1e9
