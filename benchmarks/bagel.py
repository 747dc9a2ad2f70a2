"""BAGEL's speed from picture to text and from text to picture, beside the arithmetic floor."""

import base64
import dataclasses
import io
import itertools
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image

from benchmarks.harness import Result, parser_for, serving
from mstar.bench.completions import Completions
from mstar.bench.floor import measure_floor
from mstar.bench.load import Load
from mstar.bench.measure import connected
from mstar.bench.workload import Figures, Reads, fresh_random
from mstar.engine.download import resolve_weights
from mstar.launch import run_main
from mstar.model.bagel.config import BagelConfig, read_config
from mstar.model.bagel.model import Bagel
from mstar.model.bagel.options import BagelOptions, plan_phases

QUESTION = "Describe this picture in detail."
SCENE = "A lighthouse on a cliff at dusk, with gulls over a rough sea, painted in oils."
# Of a 512 x 512 picture, as the ViT reads it.
_PICTURE_TOKENS = 37**2


def picture_url(side: int, *scope: object) -> str:
    """Blurred noise as a JPEG file, which no earlier request has left in the prefix cache."""
    coarse = Image.frombytes("RGB", (64, 64), fresh_random(*scope).randbytes(3 * 64 * 64))
    coarse.resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


@dataclass(frozen=True, kw_only=True)
class Questions(Completions):
    route: ClassVar[str] = "/v1/chat/completions"

    def bodies(self, model: str, concurrency: int, run: int) -> list[dict[str, Any]]:
        bodies = super().bodies(model, concurrency, run)
        for number, body in enumerate(bodies):
            source = {"url": picture_url(512, concurrency, run, number)}
            parts = [{"type": "image_url", "image_url": source}, {"type": "text", "text": QUESTION}]
            body["messages"] = [{"role": "user", "content": parts}]
            del body["prompt"]
        return bodies

    def figures(self, replies: list[Reads], seconds: float) -> Figures:
        renamed = [[(at, d.replace(b'"content":', b'"text":')) for at, d in r] for r in replies]
        return super().figures(renamed, seconds)


async def picture_seconds(load: Load, runs: int, side: int, edits: bool) -> float:
    """The median wait for the whole reply. A short first request warms every shape up."""
    route, waits = f"{load.url}/v1/images/{'edits' if edits else 'generations'}", []
    for run in range(runs + 1):
        body: dict[str, Any] = {"prompt": SCENE} | ({} if run else {"num_timesteps": 8})
        if edits:
            body["images"] = [{"image_url": picture_url(side, run)}]
        sent = time.perf_counter()
        async with load.session.post(route, json=body, raise_for_status=True) as response:
            [entry] = (await response.json())["data"]
        waits.append(time.perf_counter() - sent)
        picture = Image.open(io.BytesIO(base64.b64decode(entry["b64_json"]))).convert("L")
        # Values that are not finite would show as one flat colour.
        assert picture.size == (side, side)
        assert len(set(picture.getextrema())) == 2, "the picture is blank"
        print(f"{'Timed' if run else 'Warm-up'} picture: {waits[-1]:.2f} s", flush=True)
    return round(statistics.median(waits[1:]), 3)


def drawing_operations(config: BagelConfig) -> float:
    """In the language model's products and attention, over all steps of a default picture."""
    llm, tokens = config.llm, config.latent_side**2 + 2
    queries, keys = (heads * llm.head_size for heads in (llm.num_attention_heads, llm.kv_heads))
    weights = llm.hidden_size * (2 * queries + 2 * keys + 3 * llm.intermediate_size)
    phases = plan_phases(BagelOptions(), edits=False)
    forwards = sum((len(phase.times) - 1) * (2 if phase.guidance else 1) for phase in phases)
    return forwards * llm.num_hidden_layers * tokens * (2 * weights + 4 * tokens * queries)


def product_rate(config: BagelConfig, seconds: float = 2) -> float:
    """Operations per second in the model's largest product, kept up until the card throttles."""
    on_gpu, width = torch.cuda.is_available(), config.llm.hidden_size
    kind: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16} if on_gpu else {}
    x = torch.randn(2 * config.latent_side**2, width, **kind)
    matrix = torch.randn(2 * config.llm.intermediate_size, width, **kind) * width**-0.5
    marks = [time.perf_counter()]
    while len(marks) < 4 or marks[-1] - marks[0] < seconds:
        for _ in range(20):
            product = x @ matrix.T
        product[0, 0].item()
        marks.append(time.perf_counter())
    rounds = [after - before for before, after in itertools.pairwise(marks)]
    return 20 * 2 * len(x) * matrix.numel() / statistics.median(rounds)


async def main() -> int:
    parser = parser_for(__doc__)
    flag = parser.add_argument
    flag("--config", default="configs/bagel_single_gpu.yaml", help="the layout to serve")
    flag("--pictures", type=int, default=3, help="how many to time (default: 3)")
    flag("--edit", action="store_true", help="also time one edit")
    flag("--no-baseline", action="store_true", help="leave out the floors")
    arguments = parser.parse_args()
    weights = arguments.weights or "random"
    work = Questions(output_tokens=256, rounds=1, runs=3)
    workload = {"output_tokens": work.output_tokens, "pictures": arguments.pictures}
    result = Result("bagel", arguments, model="bagel", weights=weights, workload=workload)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = resolve_weights(Bagel, weights, Path(scratch, "model"), None, False)
        config = read_config(checkpoint)
        side = config.largest_side
        with serving(arguments.config, weights) as url:
            async with connected(url) as load:
                result.add(text := {"work": "Picture to text"} | await load.measure(work, 1))
                seconds = await picture_seconds(load, arguments.pictures, side, edits=False)
                result.add(drawing := {"work": "Text to picture", "picture_seconds": seconds})
                if arguments.edit:
                    seconds = await picture_seconds(load, 1, side, edits=True)
                    result.add({"work": "Edit", "picture_seconds": seconds})
        if arguments.no_baseline:
            return 0
        result.content["operations_per_second"] = rate = product_rate(config)
        drawing["floor_seconds"] = round(least := drawing_operations(config) / rate, 3)
        drawing["share"] = round(least / drawing["picture_seconds"], 3)
        result.save()
        if torch.cuda.is_available():
            shutil.copyfile(checkpoint.folder / "llm_config.json", Path(scratch, "config.json"))
            floor = measure_floor(Path(scratch))
            least = floor.step_ms(1, _PICTURE_TOKENS + work.output_tokens / 2)
            result.content["floor"] = dataclasses.asdict(floor)
            text |= {
                "floor_ms": round(least, 3),
                "share": round(least / text["between_tokens_ms"], 3),
            }
            result.save()
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
