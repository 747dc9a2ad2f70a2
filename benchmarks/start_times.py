"""Cold and warm start times at each compile level, and the speed that each level gives."""

import tempfile
import time

from benchmarks.harness import Result, counts, parser_for, serving
from mstar.bench.completions import Completions
from mstar.bench.measure import connected, describe
from mstar.launch import run_main

# Each of these can name a cache, and so make a start warm.
CACHES = (
    "XDG_CACHE_HOME",
    "FLASHINFER_WORKSPACE_BASE",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


async def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--config", default="benchmarks/llama-3b.yaml")
    parser.add_argument("--levels", type=counts, default="0,1,2")
    parser.add_argument("--concurrency", type=int, default=16)
    arguments = parser.parse_args()
    work = Completions(rounds=1, runs=3)
    server = (arguments.config, arguments.weights)
    result = Result(
        "start-times", arguments, config=server[0], weights=server[1], workload=describe(work)
    )
    for level in arguments.levels:
        row = {"level": level, "concurrency": arguments.concurrency}
        with tempfile.TemporaryDirectory() as folder:
            caches = {name: f"{folder}/{name.lower()}" for name in CACHES}
            for start in ("cold", "warm"):
                launched = time.perf_counter()
                with serving(*server, f"-O{level}", variables=caches) as url:
                    async with connected(url) as load:
                        # Whatever is compiled at the first request belongs to the start.
                        await load.run(work, 1, work.bodies(load.model, 1, -2))
                        row[f"{start}_seconds"] = round(time.perf_counter() - launched, 1)
                        if start == "warm":
                            row |= await load.measure(work, arguments.concurrency)
        result.add(row)
    return 0


if __name__ == "__main__":
    raise SystemExit(run_main(main))
