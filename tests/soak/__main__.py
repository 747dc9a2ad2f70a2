"""`python -m tests.soak`, which `make soak` runs."""

import argparse
import asyncio
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

from tests.soak.load import faults_of_load
from tests.soak.loads import LOADS
from tests.soak.run import ENDINGS, Settings, Soak
from tests.soak.scenes import SCENES
from tests.soak.server import FRONTENDS

# Of the standalone servers' requests, what Dynamo and Triton each get.
_SHARE_BEHIND_OTHERS = 0.15


def parse():
    parser = argparse.ArgumentParser("python -m tests.soak")
    flag = parser.add_argument
    flag("--requests", type=int, default=4000, help="to the standalone servers, after warm-up")
    flag("--frontends", nargs="+", choices=FRONTENDS, help="default: all, on a CPU")
    flag("--scenes", nargs="+", choices=[*SCENES, *LOADS], help="default: all that can be judged")
    flag("--seed", type=int, default=Settings.seed)
    flag("--device", choices=("cpu", "cuda"), default=Settings.device)
    flag("--dtype", choices=("float32", "bfloat16"), default=Settings.dtype)
    flag("--timeout", type=float, default=Settings.timeout, help="the servers' own, per request")
    flag("--warm-up", type=int, default=Settings.warm_up, help="requests before each baseline")
    flag("--small-caches", action="store_true", help="lets a short warm-up settle the RSS")
    flag("--endings", nargs="*", choices=ENDINGS, default=Settings.endings, help="of a worker")
    flag("--within", type=float, default=Settings.within, help="seconds; cuts the traffic short")
    arguments = parser.parse_args()
    is_exact = arguments.dtype == "float32"
    is_usual = is_exact and arguments.device == "cpu"
    allowed = [s.name for s in SCENES.values() if s.only_text or is_exact] + [*LOADS] * is_usual
    arguments.scenes = arguments.scenes or allowed
    arguments.frontends = arguments.frontends or (FRONTENDS if is_usual else FRONTENDS[:1])
    if set(arguments.scenes) - set(allowed):
        parser.error(f"with that device and dtype only {' and '.join(allowed)} can be judged")
    if not is_exact and set(arguments.frontends) != {"standalone"}:
        parser.error(f"in {arguments.dtype} only the standalone server can be judged")
    return vars(arguments)


async def faults_of(scene, count, settings):
    """One scene's failure leaves the others to finish."""
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        soak = Soak(scene, settings, Path(folder))
        try:
            async with asyncio.timeout(settings.within) as limit:
                await soak.run(count)
        except Exception:
            late = f"it did not end within {settings.within:g} s"
            fault = late if limit.expired() else traceback.format_exc()[-1500:]
            soak.faults.append(f"{scene.name}: {fault}")
    return soak.faults


async def run_traffic(frontends, scenes, requests, settings):
    """Each scene's faults behind each of those frontends, all at once."""
    runs = {}
    for frontend in frontends:
        chosen = [s for s in scenes if s.everywhere or frontend == "standalone"]
        for scene in chosen:
            count = round(requests * scene.share / sum(other.share for other in chosen))
            runs[frontend, scene.name] = faults_of(
                scene, count, replace(settings, frontend=frontend)
            )
    return dict(zip(runs, await asyncio.gather(*runs.values()), strict=True))


async def run_loads(pairs):
    """Those that measure times or memory have the machine to themselves. The rest mostly wait."""
    results, places = {}, asyncio.Semaphore(3)

    async def run(frontend, load):
        async with places:
            results[frontend, load.name] = await faults_of_load(load, frontend)

    await asyncio.gather(*(run(frontend, load) for frontend, load in pairs if not load.alone))
    for frontend, load in pairs:
        if load.alone:
            await run(frontend, load)
    return results


async def main(requests, frontends, scenes, **settings):
    usual, traffic = Settings(**settings), [SCENES[name] for name in scenes if name in SCENES]
    results = await run_traffic({"standalone"} & set(frontends), traffic, requests, usual)
    shorter = replace(usual, endings=usual.endings[:1], small_caches=True)
    shorter = replace(shorter, warm_up=usual.warm_up // 3, timeout=min(usual.timeout, 10))
    others = [frontend for frontend in frontends if frontend != "standalone"]
    results |= await run_traffic(others, traffic, requests * _SHARE_BEHIND_OTHERS, shorter)
    loads = [LOADS[name] for name in scenes if name in LOADS]
    results |= await run_loads(
        [(f, load) for load in loads for f in load.frontends if f in frontends]
    )
    for (frontend, name), faults in results.items():
        verdict = f"{len(faults)} FAULTS" if faults else "passed"
        if faults is None:
            verdict = "NOT RUN, as this machine does not allow it"
        print(*(faults or ())[:8], f"{frontend} {name}: {verdict}", sep="\n")
    print(f"SOAK {'FAILED' if any(results.values()) else 'PASSED'}")
    return any(results.values())


if __name__ == "__main__":
    sys.exit(asyncio.run(main(**parse())))
