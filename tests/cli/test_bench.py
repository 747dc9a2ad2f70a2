import json
import subprocess

import pytest

from benchmarks.write_page import PAGE, render
from mstar.bench.floor import Floor
from tests.support.checkpoints import SMOLLM
from tests.support.servers import MSTAR, serving

pytestmark = pytest.mark.slow


def bench(weights, output, *flags):
    with serving(weights) as server:
        sources = ["--url", server.url, "--checkpoint", weights, "--output", output]
        subprocess.run([*MSTAR, "bench", *sources, "--runs", "1", *flags], check=True)
    return json.loads(output.read_text())


def test_a_result_file_has_a_row_per_concurrency(tiny_llama, tmp_path):
    flags = (
        "--concurrency",
        "1,3",
        "--output-tokens",
        "20",
        "--prefix-tokens",
        "64",
        "--baseline",
        "batched",
    )
    result = bench(tiny_llama[0], tmp_path / "result.json", *flags)
    assert all(row["unshared_first_token_ms"] > 0 for row in result["rows"])
    assert {"command", "card", "versions", "commit"} <= result.keys()
    assert [(row["concurrency"], row["baseline"]["batch_size"]) for row in result["rows"]] == [
        (1, 1),
        (3, 3),
    ]
    assert all(
        0 < row["between_tokens_ms"] <= row["between_tokens_p99_ms"] for row in result["rows"]
    )


def test_batching_on_a_cpu_triples_the_speed_of_transformers(tmp_path):
    lengths = ("--prompt-tokens", "32", "--output-tokens", "48")
    flags = ("--concurrency", "8", *lengths, "--baseline", "sequential")
    [row] = bench(SMOLLM, tmp_path / "result.json", *flags)["rows"]
    assert row["tokens_per_second"] >= 3 * row["baseline"]["tokens_per_second"]


def test_the_floor_counts_the_weights_once_and_the_cache_per_row():
    assert Floor(6_000, 10, copy_bytes_per_second=2e6).step_ms(rows=4, context=50) == 4


def test_the_performance_page_shows_the_recorded_results():
    assert PAGE.read_text() == render()
