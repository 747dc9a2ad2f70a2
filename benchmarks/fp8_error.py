"""What rounding a text model's matrices to FP8 does to its perplexity. Runs on a CPU."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from mstar.layers.quantization import fp8

WINDOW = 512


def round_like_the_engine(model: PreTrainedModel) -> None:
    head = model.get_output_embeddings()
    # A new parameter, since the embedding that it may be tied to stays as it is.
    head.weight = nn.Parameter(
        fp8.fake_quantize(head.weight.data, integers=True), requires_grad=False
    )
    for layer in model.get_decoder().modules():
        if isinstance(layer, nn.Linear) and fp8.can_quantize(layer.weight):
            layer.weight.data = fp8.fake_quantize(layer.weight.data)


def round_mlp_inputs(model: PreTrainedModel) -> None:
    """As the engine does in its long steps."""
    for name, layer in model.get_decoder().named_modules():
        if ".mlp." in name and isinstance(layer, nn.Linear) and fp8.can_quantize(layer.weight):
            layer.register_forward_pre_hook(lambda _, inputs: fp8.fake_quantize_tokens(*inputs))


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    return math.exp(sum(model(ids[None], labels=ids[None]).loss for ids in windows) / len(windows))


def spread_windows(weights: str, text: str, count: int) -> Tensor:
    ids = torch.tensor(AutoTokenizer.from_pretrained(weights)(text, verbose=False).input_ids)
    windows = ids.unfold(0, WINDOW, WINDOW)
    return windows[:: max(len(windows) // count, 1)][:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens")
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    model = AutoModelForCausalLM.from_pretrained(arguments.weights, dtype=torch.float32)
    windows = spread_windows(arguments.weights, text, arguments.windows)
    before = perplexity(model, windows)
    print(f"Perplexity: {before:.2f}")
    for steps, round_more in (("short", round_like_the_engine), ("long", round_mlp_inputs)):
        round_more(model)
        after = perplexity(model, windows)
        print(f"In FP8, in {steps} steps: {after:.2f} ({after / before - 1:+.2%})")


if __name__ == "__main__":
    main()
