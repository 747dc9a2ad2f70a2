"""What the workers' metrics and the profiles say, on a model whose stages are spread out."""

import asyncio
import json
import re

import pytest
import yaml

from mstar.engine import Telemetry
from mstar.errors import BadRequest, StartupError
from mstar.protocol import Media
from tests.conftest import ROOT
from tests.support.engines import chunks_of, engine_for, streaming, wait_until_idle
from tests.support.http import client_of
from tests.support.metrics import Scrape, promtool, reported
from tests.support.servers import wait_for
from tests.toys.relay import SAMPLE_RATE

MONITORING = ROOT / "deploy" / "monitoring"
PAGES, PROMPT, TOKENS = 64, list(range(3, 43)), 8
ASKED = {"raw": PROMPT, "outputs": ["text", "audio"], "max_output_tokens": TOKENS}
# Prefill is apart, so that a cache moves. Ranks 1 and 2 are one TP group, and must count once.
GROUPS = [
    {"node_names": ["Thinker"], "ranks": [0], "graph_walks": ["prefill"]},
    {"node_names": ["Thinker"], "ranks": [1, 2], "tp_size": 2, "graph_walks": ["decode"]},
    {"node_names": ["Talker"], "ranks": [1, 2], "tp_size": 2},
    {"node_names": ["Codec"], "ranks": [0]},
]


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("profiles") / "stats.txt"
    path.write_text("earlier\n")
    return path


@pytest.fixture(scope="module")
async def engine(tiny_llama, log_path):
    async with engine_for(
        "tests.toys.relay:Relay",
        tiny_llama[0],
        telemetry=Telemetry(metrics=True, log_stats_file=log_path),
        node_groups=GROUPS,
        resources={"kv_cache": {"max_num_pages": PAGES}},
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
async def run(engine):
    """The chunks of two equal requests, and a scrape after them."""
    chunks = []
    for name in ("one", "two"):
        chunks += await chunks_of(engine, request_id=name, ignore_eos=True, **ASKED)
        await wait_until_idle(engine)
    return chunks, await reported(engine)


def audio_of(chunks):
    return [chunk.data for chunk in chunks if chunk.modality == "audio" and chunk.data]


def test_steps_are_counted_once_per_node_and_walk(run):
    chunks, scrape = run
    steps = {
        "Thinker prefill": 2,
        "Thinker decode": 2 * (TOKENS - 1),
        "Talker prefill": 2,
        "Talker decode": 2 * TOKENS,
    }
    for name in ("step_seconds_count", "batch_size_count", "batch_size_sum"):
        counted = scrape.by(name, "component", "graph_walk")
        assert counted.pop("Codec codec_chunk") >= len(audio_of(chunks))
        assert counted == steps
    assert 0 < scrape("step_seconds_sum", component="Talker") < scrape("request_engine_seconds_sum")


def test_pages_and_the_prefix_cache(run):
    _, scrape = run
    assert scrape.by("kv_pages_total", "component", "resource") == {
        "Thinker kv_cache": 2 * PAGES,
        "Talker kv_cache": PAGES,
    }
    # Both of its pools keep the prompt. The Talker shares the second.
    full = len(PROMPT) // 16
    for name in ("kv_pages_used", "kv_pages_cached"):
        assert scrape.by(name, "component") == {"Thinker": 2 * full, "Talker": full}
    assert scrape("prefix_cache_query_tokens_total", component="Thinker") == 2 * len(PROMPT)
    assert scrape.by("prefix_cache_hit_tokens_total", "component") == {"Thinker": 32}


def test_transfers_and_output(run):
    chunks, scrape = run
    pcm, to_client = audio_of(chunks), {"src": "Codec", "dst": "api_server", "transport": "SHM"}
    assert scrape("transfers_total", **to_client) == len(pcm)
    assert scrape("transfer_seconds_count", **to_client) == len(pcm)
    assert scrape("transfer_bytes_total", **to_client) == 2 * sum(map(len, pcm))
    # Per request, the leader reads the cache, and then its follower does.
    assert scrape("transfer_seconds_count", src="Thinker") >= 2
    assert scrape("transfer_seconds_count") == len(pcm) + 4
    assert scrape("output_chunks_total", modality="audio") == len(pcm)
    assert scrape("output_bytes_total") == sum(len(chunk.data) for chunk in chunks)
    seconds = sum(map(len, pcm)) / 2 / SAMPLE_RATE
    assert scrape("output_audio_seconds_total") == pytest.approx(seconds)
    assert scrape.by("time_to_first_chunk_seconds_count", "modality") == {"text": 2, "audio": 2}
    assert scrape.by("requests_total", "output_modalities") == {"audio,text": 2}


def test_a_profile_has_its_four_sections(run, log_path):
    earlier, _, profile, *_ = log_path.read_text().split(" Request profile: ")
    assert earlier.startswith("earlier\n")
    contents, timeline, timings, transfers = profile.split("-" * 60)
    assert contents.startswith("two\n")
    assert re.search(r"Inputs:\n +text +x1 +160 B\n Outputs:", contents)
    assert re.search(rf"audio +x{len(audio_of(run[0])) // 2} ", contents)
    *stages, total = map(float, re.findall(r"(\S+) ms", timeline))
    assert (len(stages), min(stages) >= 0) == (6, True)
    assert sum(stages) == pytest.approx(total, abs=0.4)
    assert re.search(rf"Thinker\n +decode +n={TOKENS - 1} .*\n +prefill +n=1 ", timings)
    whole, *parts = map(float, re.findall(r"(\S+) \(", re.search("decode.*", timings)[0]))
    assert whole == pytest.approx(sum(parts), abs=0.03)
    received, sent = transfers.split("tx, by source")
    assert re.search(r"worker_0 → worker_1\n +kv_cache +\S+ KiB", received)
    assert re.search(r"worker_0 → api_server\n +output ", received)
    assert re.search(r"worker_0\n +kv_cache +\S+ KiB", sent)


async def test_an_aborted_request_has_a_profile_too(engine, run, log_path):
    async with streaming(engine, raw=[5, 6], ignore_eos=True, request_id="left"):
        pass
    await wait_until_idle(engine)
    await asyncio.to_thread(wait_for, lambda: "profile: left (abort)" in log_path.read_text(), 5)
    assert re.search(r"prefill +n=1 ", log_path.read_text().partition("left (abort)")[2])


@pytest.fixture(scope="module")
async def every_series(engine, run):
    engine.model.input_modalities += ("audio",)
    async with client_of(engine) as http:
        await http.get("/nowhere")
    with pytest.raises(BadRequest, match="between"):
        await chunks_of(engine, Media("audio", bytes(2000)), raw=[10**6])
    return Scrape.of(engine)


def test_uploads_are_measured_whatever_becomes_of_them(every_series):
    assert every_series.by("upload_size_bytes_sum", "modality") == {"audio": 2000}
    failures = every_series.by("data_worker_preprocess_failures_total", "input_modalities")
    assert failures == {"audio,text": 1}


def test_promtool_accepts_the_output_and_the_rules(every_series):
    _, findings = promtool("check", "metrics", text=every_series.text)
    # The contract fixes this one name, against Prometheus's custom.
    assert findings == 'mstar_kv_pages_total non-counter metrics should not have "_total" suffix\n'
    status, report = promtool("check", "config", MONITORING / "prometheus.yml")
    assert (status, "9 rules found" in report) == (0, True)


def test_each_query_is_valid_and_names_real_series(every_series, tmp_path):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [{"record": f"a:b{n}", "expr": q} for n, q in enumerate(queries)]
    text = yaml.dump({"groups": [{"name": "panels", "rules": rules}]}, width=1000)
    (tmp_path / "rules.yml").write_text(text.replace("$__rate_interval", "1m"))
    assert promtool("check", "rules", tmp_path / "rules.yml")[0] == 0

    labels = {sample.name: {*sample.labels, "instance"} for sample in every_series.samples}
    [alerts] = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    for query in queries + [rule["expr"] for rule in alerts["rules"][1:]]:
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        for name, selector in re.findall(r"(mstar_\w+)(?:\{(.*?)\})?", query):
            assert grouped | set(re.findall(r"(\w+)=", selector)) <= labels[name], query


async def test_a_log_that_cannot_be_written_stops_start_up(tmp_path):
    telemetry = Telemetry(log_stats_file=tmp_path / "missing" / "stats.txt")
    with pytest.raises(StartupError, match="cannot write profiles"):
        await engine_for("llama", "tiny", telemetry=telemetry).start()
