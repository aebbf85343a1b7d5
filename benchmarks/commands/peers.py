"""What a user would write with the usual libraries in place of each command.

Sequences are sorted by length and batched by tokens, so next to nothing is padding.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SIDES = ("chosen", "rejected")
_BATCH_TOKENS = 2048


def transformers_scores(backbone: str, data: str, precision: str = "fp32") -> None:
    """Both texts of every row through a sequence classifier."""
    import torch

    tokenizer, model = _classifier(backbone, {"fp32": torch.float32, "bf16": torch.bfloat16}[precision])
    texts = [_text(tokenizer, row, side) for row in _rows(data) for side in SIDES]
    with torch.inference_mode():
        for _, batch in _batches(tokenizer, texts):
            model(**batch).logits.tolist()


def transformers_training(backbone: str, data: str) -> None:
    """An epoch of a plain loop: 70% frozen, bf16 autocast, 8 pairs a step."""
    import torch

    tokenizer, model = _classifier(backbone, torch.float32)
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    embeddings = getattr(model.base_model, "embeddings", model.get_input_embeddings())
    for module in (embeddings, *layers[: int(0.7 * len(layers))]):
        module.requires_grad_(False)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    rows = sorted(_rows(data), key=lambda row: max(len(_text(tokenizer, row, side)) for side in SIDES))
    for start in range(0, len(rows), 8):
        texts = [_text(tokenizer, row, side) for row in rows[start : start + 8] for side in SIDES]
        pairs = max(1, 4 * _BATCH_TOKENS // (2 * len(texts[-1])))  # about four characters a token
        for at in range(0, len(texts), 2 * pairs):
            batch = tokenizer(texts[at : at + 2 * pairs], padding=True, truncation=True, return_tensors="pt")
            with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
                scores = model(**batch).logits.float().view(-1, 2)
            torch.nn.functional.softplus(scores[:, 1] - scores[:, 0]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def transformers_samples(backbone: str, data: str, new_tokens: int) -> None:
    """`generate` from the whole softmax, for 32 distinct prompts at a time."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(backbone)
    prompts = sorted({row["prompt"] for row in _rows(data)}, key=len)
    for start in range(0, len(prompts), 32):
        batch = tokenizer(prompts[start : start + 32], padding=True, return_tensors="pt")
        sampled = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=new_tokens)
        tokenizer.batch_decode(sampled[:, batch.input_ids.shape[1] :])


def transformers_copy(backbone: str, out: str) -> None:
    """Load a classifier and save it."""
    import torch

    for part in _classifier(backbone, torch.float32):
        part.save_pretrained(out)


def embeddings(backbone: str, data: str, with_prompt: bool = True) -> Any:
    """Mean states of each distinct text, once; returns each row's chosen less rejected."""
    import torch

    tokenizer, model = _classifier(backbone, torch.float32)
    texts = [_text(tokenizer, row, s) if with_prompt else row[s] for row in _rows(data) for s in SIDES]
    distinct = {text: at for at, text in enumerate(dict.fromkeys(texts))}
    vectors = torch.zeros(len(distinct), model.config.hidden_size)
    with torch.no_grad():
        for places, batch in _batches(tokenizer, list(distinct)):
            mask = batch["attention_mask"][..., None]
            vectors[places] = (model.base_model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    index = torch.tensor([distinct[text] for text in texts]).view(-1, 2)
    return (vectors[index[:, 0]] - vectors[index[:, 1]]).numpy()


def regressions(backbone: str, data: str, with_prompt: bool, folds: int) -> None:
    """Embeddings, then scikit-learn's logistic regression for everyone and for each annotator, by fold."""
    import numpy as np
    import pandas as pd
    from sklearn.linear_model import LogisticRegression

    differences = embeddings(backbone, data, with_prompt)
    annotators = pd.Series([row["annotator"] for row in _rows(data)])
    groups = [np.arange(len(annotators)), *annotators.groupby(annotators).indices.values()]
    for left_out in range(folds + 1):  # the last leaves nothing out
        for group in groups:
            if len(rows := differences[group[group % max(folds, 1) != left_out] if folds else group]):
                wins = np.repeat([1, 0], len(rows))
                LogisticRegression(fit_intercept=False).fit(np.vstack([rows, -rows]), wins)


def pandas_pool(data: str, out: str) -> None:
    """The geometric pool alone: no checks and no costs."""
    import numpy as np
    import pandas as pd

    table = pd.read_json(data, lines=True, engine="pyarrow")
    table["probability"] = np.log(table["probability"])
    pooled = np.exp(table.groupby(["prompt", "response"])["probability"].mean())
    (pooled / pooled.groupby("prompt").transform("sum")).reset_index().to_json(
        out, orient="records", lines=True
    )


def pandas_pool_and_costs(data: str, out: str) -> None:
    """The geometric pool and each annotator's cost, as `pool` gives them, with no checks."""
    import numpy as np
    import pandas as pd

    table = pd.read_json(data, lines=True, engine="pyarrow")
    item = table.groupby(["prompt", "response"], sort=False).ngroup()
    opinion = table.groupby(["prompt", "annotator"], sort=False).ngroup()
    logs = np.log(table["probability"])
    total, members = logs.groupby(item).transform("sum"), logs.groupby(item).transform("size")
    pool, rest = (np.exp(mean) for mean in (total / members, (total - logs) / (members - 1)))
    pool, rest = (each / each.groupby(opinion).transform("sum") for each in (pool, rest))
    table["pooled"] = pool
    table["cost"] = ((members - 1) * pool * np.log(pool / rest)).groupby(opinion).transform("sum")
    with Path(out).open("w") as file:
        for group, columns in ((item, ["response", "pooled"]), (opinion, ["annotator", "cost"])):
            table.loc[~group.duplicated(), ["prompt", *columns]].to_json(file, orient="records", lines=True)


def datasets_map(backbone: str, data: str, out: str) -> None:
    """Load OpenAI's records and tokenise both sides of each, as TRL prepares a table."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)

    def tokenised(rows: dict[str, list]) -> dict[str, list]:
        records = list(zip(rows["info"], rows["summaries"], strict=True))
        return {
            side: tokenizer([info["post"] + both[at]["text"] for info, both in records]).input_ids
            for at, side in enumerate(SIDES)
        }

    table = datasets.Dataset.from_json(data, cache_dir=out)
    table.map(tokenised, batched=True, remove_columns=table.column_names)


def _rows(data: str) -> list[dict[str, Any]]:
    with Path(data).open(encoding="utf-8") as file:
        return list(map(json.loads, file))


def _text(tokenizer: Any, row: dict[str, Any], side: str) -> str:
    prompt = row["prompt"]
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    return prompt + row[side]


def _classifier(backbone: str, dtype: Any) -> tuple[Any, Any]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        backbone, num_labels=1, dtype=dtype
    )
    model.config.pad_token_id, model.config.use_cache = tokenizer.pad_token_id, False
    return tokenizer, model


def _batches(tokenizer: Any, texts: list[str]) -> Iterator[tuple[list[int], Any]]:
    ids = tokenizer(texts, truncation=True).input_ids
    order, start = sorted(range(len(ids)), key=lambda at: -len(ids[at])), 0
    while start < len(order):
        places = order[start : start + max(1, _BATCH_TOKENS // len(ids[order[start]]))]
        yield places, tokenizer.pad({"input_ids": [ids[at] for at in places]}, return_tensors="pt")
        start += len(places)
