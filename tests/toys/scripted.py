"""A tiny Llama whose replies a grammar dictates, so that it acts as an agent's model would.

The prompt, the sampler, the detokenizer and the parsers are all the real ones.
"""

import json
import re

from msgspec import structs

from mstar.model.common.decoder.model import DecoderModel

THOUGHT = "Oslo is a city."
GREETING = "Hello there. How are you?"
WEATHER = {"city": "Oslo"}
FORECAST = {"city": "Oslo", "degrees": 7}


def write_checkpoint(folder):
    # Imported here, since the server's process imports this module and needs no torch.
    from tests.support.checkpoints import write_tiny_decoder
    from tests.support.tools import MARKERS, TAGGED, write_tokenizer

    write_tiny_decoder(folder, "llama", max_position_embeddings=8192)
    write_tokenizer(folder, "{# It may open a reply with <think>. #}" + TAGGED, MARKERS)
    return folder


def script(request, options):
    """It calls each tool once, then gives JSON if that is asked for, and else reports or greets."""
    if not request.messages:
        return GREETING
    last = request.messages[-1]
    thought = f"<think>{THOUGHT}</think>" if "Think" in request.text else ""
    if options.tools and last.role == "user":
        functions = [tool.function for tool in options.tools]
        return thought + "\n".join(map(_call, functions))
    if options.response_format and options.response_format.type != "text":
        return thought + json.dumps(FORECAST)
    return thought + (f"It is {last.parts[0]}." if last.role == "tool" else GREETING)


def _call(function):
    names = (function.parameters or {}).get("properties", ())
    call = {"name": function.name, "arguments": {name: FORECAST[name] for name in names}}
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


class Scripted(DecoderModel):
    def prepares_quickly(self, request):
        return False

    def make_prompt(self, request, options):
        prompt, markers = super().make_prompt(request, options), self.tokenizer.markers
        pieces = filter(None, re.split("(</?think>|</?tool_call>)", script(request, options)))
        rule = " ".join(f"<[{markers[p]}]>" if p in markers else json.dumps(p) for p in pieces)
        prompt.sampling = structs.replace(prompt.sampling, grammar=f"start: {rule}")
        return prompt
