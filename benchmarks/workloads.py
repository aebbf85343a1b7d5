"""The rows and settings that the speed benchmarks share. The texts are TL;DR posts and their summaries."""

from pathlib import Path

BACKBONE = "HuggingFaceTB/SmolLM2-135M"
FROZEN = 0.7
PAIRS_A_STEP = 8
MAX_LENGTH = 1024
# What the `hetrlhf` command asks of glibc for itself. Both sides get it.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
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


def chat_rows(path: Path, pairs: int) -> list[dict[str, str]]:
    """Made-up chats of four turns with one pair a turn: a post, then three requests for another summary."""
    posts: dict[str, list[dict[str, str]]] = {}
    for row in workload_rows(path, False, None):
        posts.setdefault(row["prompt"], []).append(row)
    rows = []
    for prompt, own in [post for post in posts.items() if len(post[1]) >= 4][: pairs // 4]:
        for turn, (row, request) in enumerate(zip(own, (*_FOLLOW_UPS, ""), strict=False), 1):
            # Numbered, since a post's pairs repeat its summaries and real turns would not.
            rows.append(row | {"prompt": prompt} | {s: f" {turn}.{row[s]}" for s in ("chosen", "rejected")})
            prompt += f"{rows[-1]['chosen']}\n\nUser: {request}\n\nAssistant:"
    return rows


WORKLOADS = {
    "grouped": lambda folder, pairs: workload_rows(folder / "batch18.json", False, pairs),
    "chats": lambda folder, pairs: chat_rows(folder / "batch18.json", pairs),
    "single": lambda folder, pairs: workload_rows(folder / "batch13.json", True, pairs),
}
