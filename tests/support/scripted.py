"""A real Llama whose weights make it reason and then answer, in words that tests know."""

import itertools

import torch

from mstar.graph import Tokenizer
from tests.support.checkpoints import END_TOKEN, write_tiny_decoder
from tests.support.tools import MARKERS, MISTRAL_TOKENS, XML, closed, tool, write_tokenizer

REASONING, ANSWER = "Hm.", "OK"
PAINTED = {"colour": "red", "coats": 2, "wet": True}
_SHAPES = {"colour": "string", "coats": "integer", "wet": "boolean"}
PAINT = [tool("paint", closed(**{k: {"type": _SHAPES[k], "const": v} for k, v in PAINTED.items()}))]
# As in Qwen3 the model opens its reasoning, or as in Qwen3.5 the template does, given `opens`.
THINKING = (
    "{{ preface }}"
    + XML
    + ("{% if enable_thinking is false %}{{ '<think></think>' }}{% elif opens %}<think>{% endif %}")
)
THINKING = THINKING.replace("assistant:", "{% if add_generation_prompt %}assistant:{% endif %}")


def write_scripted(folder, template=THINKING, tags=("<think>", "</think>")):
    """Each token of the script is followed by the next, whatever came before it."""
    model = write_tiny_decoder(folder, "llama", num_hidden_layers=1, tie_word_embeddings=False)
    tokenizer = Tokenizer(write_tokenizer(folder, template, MARKERS, MISTRAL_TOKENS))
    script = [*tokenizer.encode(f":{tags[0]}{REASONING}{tags[1]}{ANSWER}"), END_TOKEN]
    layer, head = model.model.layers[0], model.lm_head.weight
    for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight):
        weight.zero_()
    model.model.norm.weight.fill_(1)
    embedding = model.model.embed_tokens.weight
    embedding[:, : len(script)] = head[:, : len(script)] = 0
    for place, (token, following) in enumerate(itertools.pairwise(script)):
        embedding[token] = torch.eye(embedding.shape[1])[place]
        head[following, place] = 4
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    model.save_pretrained(folder)
    return folder
