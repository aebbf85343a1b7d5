"""A language of a few words, whose short responses can all be listed, and rewards that count them."""

import itertools

import tokenizers
import torch
import transformers

from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.models.basis_head import BasisHead
from hetrlhf.models.reward import RewardModel
from hetrlhf.runtime.tokens import Tokens, to_bytes

WORDS = list("abcdefghijklmn")
EOS = 1


def build(folder, seed=0, likely=4, **settings):
    """A random GPT-NeoX over WORDS. Nearly all of its mass is on EOS and the first `likely` words."""
    vocabulary = {word: index for index, word in enumerate(["<s>", "</s>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="n"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": len(vocabulary), "bos_token_id": 0, "eos_token_id": EOS, "initializer_range": 0.1}
    torch.manual_seed(seed)
    model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes | ids | settings))
    with torch.no_grad():
        norm, head = model.base_model.final_layer_norm, model.get_output_embeddings()
        norm.weight[0], norm.bias[0], head.weight[:, 0] = 0, 1, -12
        head.weight[EOS : 2 + likely, 0] = 0
    model.save_pretrained(folder)
    return str(folder)


def all_responses(length, stops=(EOS,)):
    """Every response of at most `length` tokens, as ids."""
    going = [token for token in range(2 + len(WORDS)) if token not in stops]
    ended = [
        [*ids, stop] for n in range(length) for ids in itertools.product(going, repeat=n) for stop in stops
    ]
    return ended + [list(ids) for ids in itertools.product(going, repeat=length)]


def as_items(policy, prompt, responses):
    return [Tokens(policy.text.prompts([prompt])[0], to_bytes(ids)) for ids in responses]


@torch.no_grad()
def plain_log_probability(model, prompt, response, temperature=1.0):
    """By transformers alone, a token at a time: [tokens]."""
    logits = model(input_ids=torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1].double()
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]


class CountingHead(BasisHead):
    """A member's reward is its taste [words] times the counts that `counting_reward` puts in the features."""

    def __init__(self, tastes):
        super().__init__()
        self.tastes = torch.tensor(tastes, dtype=torch.float32)

    def basis(self, representation):
        return representation.features[:, : self.tastes.shape[1]]

    def weights(self):
        return torch.cat([self.tastes, self.tastes.mean(0, keepdim=True)])


def counting_reward(backbone, tastes, kind="annotator", annotators=None):
    """A reward model whose values are known exactly."""
    from hetrlhf.models.backbone import describe

    def represent(feedback, report=None):
        counts = [[text.split().count(word) for word in WORDS] for text in feedback.responses]
        return describe(feedback, torch.tensor(counts, dtype=torch.float32))

    loaded = Backbone(BackboneConfig(backbone, frozen=1))
    loaded.represent = represent
    names = [str(index) for index in range(len(tastes))]
    return RewardModel(loaded, CountingHead(tastes), kind, names, annotators or {n: int(n) for n in names})
