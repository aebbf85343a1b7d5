"""Seeded tables, random models and run folders for the jobs. Each is made once, in the work folder."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numpy as np

from hetrlhf.feedback.read import read_feedback
from hetrlhf.files import atomic, write_json_lines

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")
RANDOM_MODELS = {
    "tiny-llama": ("llama", (64, 128, 2, 2, 32)),
    "small-qwen3": ("qwen3", (384, 1024, 6, 2, 192)),
    "wide-llama": ("llama", (2048, 5632, 16, 16, 128)),
}
HUB_MODELS = {
    "pythia": "EleutherAI/pythia-70m",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
}
# Words in a prompt and in a response, responses to a prompt, and comparisons of them.
SHAPES = {
    "usual": (100, 30, 4, 6),
    "posts": (330, 35, 4, 6),
    "long": (15, 400, 2, 1),
    "chat": (240, 60, 2, 1),
    "wide": (300, 20, 2000, 2000),
    "crowd": (10, 15, 20, 1000),
}


def kept(suffix: str = "") -> Callable:
    """Turn `make(self, path, *settings)` into a method of the settings that gives the path."""

    def decorate(make: Callable[..., None]) -> Callable[..., str]:
        @wraps(make)
        def path_of(self: "Inputs", *settings: Any) -> str:
            path = self.folder / ("-".join(map(str, (make.__name__, *settings))) + suffix)
            if not path.exists():
                with atomic(path) as scratch:
                    make(self, scratch, *settings)
            return str(path)

        return path_of

    return decorate


class Inputs:
    def __init__(self, folder: Path, tldr: Path) -> None:
        self.folder, self.tldr = folder, tldr

    @kept(".jsonl")
    def comparisons(self, path: Path, shape: str, rows: int, annotators: int, who: str = "a") -> None:
        write_json_lines(path, _comparisons(shape, rows, annotators, who))

    @kept(".jsonl")
    def real_tldr(self, path: Path, rows: int, annotators: int) -> None:
        """Whole posts of batch18.json, dealt to made-up annotators."""
        if not self.tldr.is_dir():
            raise FileNotFoundError(f"{self.tldr} is absent; pass --data, a folder with batch18.json")
        feedback = read_feedback(self.tldr / "batch18.json")
        records = np.argsort(feedback.prompt, kind="stable")[:rows]
        lines = (
            {"prompt": feedback.prompts[feedback.prompt[record]], "annotator": f"a{at % annotators}"}
            | dict(zip(("chosen", "rejected"), (feedback.responses[i] for i in items), strict=True))
            for at, (record, items) in enumerate(zip(records, feedback.items[records], strict=True))
        )
        write_json_lines(path, lines)

    @kept(".json")
    def openai_records(self, path: Path, rows: int) -> None:
        """Made-up text in the layout of OpenAI's comparisons."""
        records = (
            {
                "info": {"id": "t3", "post": row["prompt"], "title": row["prompt"][:60], "subreddit": "r"},
                "summaries": [{"text": row[side], "policy": "ref"} for side in ("chosen", "rejected")],
                "choice": 0,
                "worker": row["annotator"],
                "split": "train",
                "extra": {"confidence": 7},
            }
            for row in _comparisons("posts", rows, 50, "a")
        )
        write_json_lines(path, records)

    @kept(".jsonl")
    def opinions(self, path: Path, rows: int) -> None:
        """25 annotators and 4 answers for each prompt."""
        shares = np.random.default_rng(0).dirichlet(np.ones(4), rows // 4).ravel().tolist()
        lines = (
            {"prompt": f"Question {at // 100}", "response": f"Answer {at % 4}"}
            | {"annotator": f"a{at // 4 % 25}", "probability": share}
            for at, share in enumerate(shares)
        )
        write_json_lines(path, lines)

    @kept(".jsonl")
    def ratings(self, path: Path, rows: int) -> None:
        """Stars: 4 or 5 for each comparison's chosen response, and 1 or 2 for the other."""
        lines = (
            {"prompt": row["prompt"], "response": row[side], "annotator": row["annotator"]}
            | {"rating": stars + at % 2}
            for at, row in enumerate(_comparisons("usual", rows // 2, rows // 40, "a"))
            for side, stars in (("chosen", 4), ("rejected", 1))
        )
        write_json_lines(path, lines)

    def backbone(self, name: str) -> str:
        return self.hub_model(name) if name in HUB_MODELS else self.random_model(name)

    @kept()
    def hub_model(self, path: Path, name: str) -> None:
        """A copy, since the jobs are timed offline."""
        import transformers

        for kind in (transformers.AutoModel, transformers.AutoTokenizer):
            kind.from_pretrained(HUB_MODELS[name]).save_pretrained(path)

    @kept()
    def random_model(self, path: Path, name: str) -> None:
        import torch
        import transformers

        architecture, sizes = RANDOM_MODELS[name]
        shape = dict(zip(_SIZES, sizes, strict=True)) | {"num_key_value_heads": 2}
        ids = {"vocab_size": len(_tokenizer()), "bos_token_id": 1, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(architecture, tie_word_embeddings=True, **shape | ids)
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
        _tokenizer().save_pretrained(path)

    @kept()
    def run(self, path: Path, backbone: str, annotators: int) -> None:
        """A shared run of the real size, with meaningless weights: a brief fit to random features."""
        import torch

        from hetrlhf.models.backbone import Backbone, BackboneConfig, describe
        from hetrlhf.models.bayesian import BayesianHead
        from hetrlhf.models.reward import RewardModel
        from hetrlhf.runs.folder import save

        torch.manual_seed(0)
        encoder = Backbone(BackboneConfig(self.backbone(backbone), frozen=1 if backbone == "minilm" else 0.7))
        rows = _comparisons("crowd" if annotators > 1000 else "usual", max(2000, annotators), annotators, "a")
        feedback = read_feedback(rows)
        features = describe(feedback, torch.randn(len(feedback.responses), encoder.width))
        fitted = BayesianHead(encoder.width, len(feedback.annotators), steps=40)
        fitted = fitted.fit(features, feedback, torch.from_numpy(feedback.annotator))
        model = RewardModel.personal(encoder, fitted, feedback.annotators)
        model.summarise(features, feedback)
        save(model, path)

    @kept()
    def pooled_run(self, path: Path, backbone: str) -> None:
        """With a random linear head, which can be exported."""
        from hetrlhf.models.backbone import Backbone, BackboneConfig
        from hetrlhf.models.linear_head import LinearHead
        from hetrlhf.models.reward import RewardModel
        from hetrlhf.runs.folder import save

        encoder = Backbone(BackboneConfig(self.backbone(backbone)))
        save(RewardModel.pooled(encoder, LinearHead(encoder.width, 1), []), path)

    @kept()
    def policy_run(self, path: Path, backbone: str) -> None:
        """After one step of SFT."""
        import hetrlhf

        data = {"data.path": self.comparisons("usual", 24, 2, "a"), "data.validation_share": 0}
        settings = {"model.backbone.name": self.backbone(backbone), "trainer.max_steps": 1}
        hetrlhf.fit("conf/policy/sft.yaml", data | settings, run_dir=path)


@cache
def _tokenizer() -> Any:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(TOKENIZER)


def _writer(generator: np.random.Generator) -> Callable[[int], str]:
    """Text of about so many words, drawn by Zipf's law from the tokenizer's whole words."""
    pieces = _tokenizer().convert_ids_to_tokens(range(len(_tokenizer())))
    words = [" " + piece[1:] for piece in pieces if piece[0] == "Ġ" and piece[1:].isascii() and piece[3:]]
    chances = 1 / np.arange(1, len(words) + 1)
    stream = np.array(words, object)[generator.choice(len(words), 2_000_000, p=chances / chances.sum())]

    def write(length: int) -> str:
        start = generator.integers(len(stream) - 2 * length)
        return "".join(stream[start : start + int(length * generator.uniform(0.6, 1.4))])

    return write


def _comparisons(shape: str, rows: int, annotators: int, who: str) -> Iterator[dict[str, Any]]:
    """Simulated annotators in two camps, who prefer the longer and the shorter response."""
    generator = np.random.default_rng(0)
    write = _writer(generator)
    prompt_words, response_words, count, pairs = SHAPES[shape]
    for row in range(rows):
        if row % pairs == 0:
            prompt: Any = write(prompt_words)
            if shape == "chat":
                roles = ("user", "assistant", "user", "assistant", "user")
                prompt = [{"role": role, "content": write(prompt_words // len(roles))} for role in roles]
            responses = [write(response_words) for _ in range(count)]
            if count <= 20:
                compared = itertools.cycle(itertools.combinations(responses, 2))
            else:
                compared = itertools.cycle(itertools.pairwise(responses))
        annotator = row if row < annotators else int(generator.integers(annotators))
        likes_long = annotator % 2 != (generator.random() < 0.15)
        chosen, rejected = sorted(next(compared), key=len, reverse=bool(likes_long))
        yield {"prompt": prompt, "chosen": chosen, "rejected": rejected, "annotator": f"{who}{annotator}"}
