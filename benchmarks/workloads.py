"""The rows and settings that the speed benchmarks share. The texts are TL;DR posts and their summaries."""

import random
from itertools import combinations, groupby
from operator import itemgetter
from pathlib import Path

BACKBONE = "HuggingFaceTB/SmolLM2-135M"
FROZEN = 0.7
PAIRS_A_STEP = 8
MAX_LENGTH = 1024
# What the `hetrlhf` command asks of glibc for itself. Both sides get it.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
WORKLOADS = ("grouped", "chats", "single")
WORDS = [f"w{at}" for at in range(4096)]
_FOLLOW_UPS = ("Can you say that another way?", "What would you leave out?", "Try once more, please.")


def workload_rows(path: Path, one_a_post: bool, pairs: int | None) -> list[dict[str, str]]:
    """Rows in TRL's layout. A limit takes whole posts, so that the pairs a post stay as they are."""
    from hetrlhf.feedback.read import read_feedback
    from hetrlhf.feedback.records import group_indices

    feedback = read_feedback(path)
    rows: list[dict[str, str]] = []
    for group in group_indices(feedback.prompt):
        if pairs and len(rows) >= pairs:
            break
        for record in group[:1] if one_a_post else group:
            chosen, rejected = feedback.items[record][:: 1 if feedback.values[record, 0] else -1]
            rows.append(
                {
                    "prompt": feedback.prompts[feedback.prompt[record]],
                    "chosen": feedback.responses[chosen],
                    "rejected": feedback.responses[rejected],
                    "annotator": feedback.annotators[feedback.annotator[record]],
                    "split": "train",
                }
            )
    return rows


def bf16_is_native() -> bool:
    import torch

    return (
        torch.cuda.is_bf16_supported() if torch.cuda.is_available() else torch.cpu._is_avx512_bf16_supported()
    )


def workload(name: str, folder: Path | None, pairs: int) -> list[dict[str, str]]:
    """`grouped` has about 6 pairs a post and `single` one. With no `folder`, the words are made up."""
    single, wanted = name == "single", 4 * pairs if name == "chats" else pairs
    if folder:
        rows = workload_rows(folder / ("batch13.json" if single else "batch18.json"), single, wanted)
    else:
        rows = _made_up_rows(1 if single else 6, wanted)
    return _as_chats(rows)[:pairs] if name == "chats" else rows


def _made_up_rows(pairs_a_post: int, pairs: int) -> list[dict[str, str]]:
    """Four summaries of each post. A word is a token, and the lengths are about TL;DR's."""
    generator, rows = random.Random(0), []

    def text(shortest: int, longest: int) -> str:
        return " ".join(["", *generator.choices(WORDS, k=generator.randint(shortest, longest))])

    for _ in range(-(-pairs // pairs_a_post)):
        post, summaries = text(220, 480), [text(20, 48) for _ in range(4)]
        for chosen, rejected in list(combinations(summaries, 2))[:pairs_a_post]:
            rows.append({"prompt": post, "chosen": chosen, "rejected": rejected, "split": "train"})
    return rows


def _as_chats(pairs: list[dict[str, str]]) -> list[dict[str, str]]:
    """Four turns with one pair a turn: a post, then three requests for another summary."""
    rows = []
    for prompt, group in groupby(pairs, itemgetter("prompt")):
        own = list(group)
        for turn, request in enumerate((*_FOLLOW_UPS, "") if len(own) >= 4 else ()):
            rows.append(own[turn] | {"prompt": prompt})
            prompt += f"{own[turn]['chosen']}\n\nUser: {request}\n\nAssistant:"
    return rows
