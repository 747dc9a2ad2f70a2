import os

import pytest
import torch

from mstar.config.schema import parse_config
from mstar.deployment import Deployment
from mstar.distributed.parallel import Group
from mstar.engine.download import fetch
from mstar.graph import PagedCache
from mstar.worker import memory
from mstar.worker.cgroup import host_memory

MIB, CPU = 1 << 20, torch.device("cpu")
INSTALLED = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {f"{V2}/memory.max": "max"}, (INSTALLED, INSTALLED)),
        (
            "0::/",
            {f"{V2}/memory.max": 512 * MIB, f"{V2}/memory.stat": f"anon {MIB}\nfile {9 * MIB}"},
            (512 * MIB, 511 * MIB),
        ),
        (
            "0::/pod/app",
            {f"{V2}/pod/memory.max": 256 * MIB, f"{V2}/pod/app/memory.max": "max"},
            (256 * MIB, 256 * MIB),
        ),
        ("0::/app", {f"{V2}/app/memory.high": 128 * MIB}, (128 * MIB, 128 * MIB)),
        (
            "5:cpu,cpuacct:/docker/a1\n4:memory:/docker/a1",
            {f"{V1}/memory.limit_in_bytes": 64 * MIB, f"{V1}/memory.stat": f"total_rss {MIB}"},
            (64 * MIB, 63 * MIB),
        ),
        ("4:memory:/", {f"{V1}/memory.limit_in_bytes": 2**63 - 4096}, (INSTALLED, INSTALLED)),
    ],
    ids=["no limit", "container", "pod", "systemd", "v1 container", "v1 no limit"],
)
def test_the_limit_comes_from_the_cgroup(tmp_path, membership, files, expected):
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert host_memory(tmp_path) == expected


@pytest.mark.parametrize(("free", "budget"), [(1000, 256), (100, 50)])
def test_a_cpu_cache_fits_in_the_limit_beside_the_weights(monkeypatch, tiny_llama, free, budget):
    monkeypatch.setattr(memory, "host_memory", lambda: (1024 * MIB, free * MIB))
    config = parse_config({"model": "llama", "device": "cpu"})
    deployment = Deployment(config, fetch(str(tiny_llama[0]), None))
    [cache] = [r for r in deployment.model.resources.values() if isinstance(r, PagedCache)]
    groups = {cache.name: Group()}
    _, storages = memory.allocate_state(deployment, 0, [cache], CPU, torch.float32, groups)
    assert storages[cache.name].tensor.nbytes == pytest.approx(budget * MIB, rel=0.01)
