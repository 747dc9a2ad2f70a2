import io
import json
import subprocess
import sys
import wave
from dataclasses import replace

import pytest

from benchmarks import chart, gpu_idle, metrics_cost, speech, start_times, whisper_throughput
from benchmarks.harness import RESULTS, ROOT
from benchmarks.write_page import CHART, PAGE, render
from mstar.bench.completions import Completions
from mstar.bench.floor import Floor
from mstar.bench.load import Load
from mstar.bench.measure import connected, measure
from mstar.bench.speech import Speech
from mstar.bench.transcription import Transcription
from mstar.cli.main import build_parser
from mstar.errors import StartupError
from tests.support.checkpoints import SMOLLM
from tests.support.engines import engine_for, wait_until_idle
from tests.support.http import client_of
from tests.support.servers import MSTAR, serving


def bench(weights, output, *flags):
    with serving(weights) as server:
        sources = ["--url", server.url, "--checkpoint", weights, "--output", output]
        subprocess.run([*MSTAR, "bench", *sources, "--runs", "1", *flags], check=True)
    return json.loads(output.read_text())


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.alone
def test_batching_on_a_cpu_triples_the_speed_of_transformers(tmp_path):
    lengths = ("--prompt-tokens", "16", "--output-tokens", "24")
    flags = ("--concurrency", "8", *lengths, "--baseline", "sequential")
    [row] = bench(SMOLLM, tmp_path / "result.json", *flags)["rows"]
    assert row["tokens_per_second"] >= 3 * row["baseline"]["tokens_per_second"]


async def run_command(*flags):
    arguments = build_parser().parse_args(["bench", *map(str, flags)])
    return await arguments.run(arguments)


async def test_speech_is_measured_over_http(tmp_path):
    async with (
        engine_for("tests.toys.speaker:Speaker", "tiny") as engine,
        client_of(engine) as http,
    ):
        flags = ["--url", http.base_url, "--workload", "speech", "--concurrency", "1,3"]
        await run_command(*flags, "--words", 4, "--runs", 1, "--output", tmp_path / "a.json")
        result = json.loads((tmp_path / "a.json").read_text())
        assert result["workload"]["route"] == "/v1/audio/speech"
        assert [row["concurrency"] for row in result["rows"]] == [1, 3]
        for row in result["rows"]:
            # The toy takes a tenth of a second to say a character.
            texts = Speech(words=4, rounds=2, runs=1).texts(row["concurrency"], 0)
            expected = len("".join(texts)) / len(texts) / 10
            assert row["utterance_seconds"] == pytest.approx(expected, abs=1e-3)
            assert 0 < row["first_audio_ms"] <= row["first_audio_p99_ms"]
        with pytest.raises(StartupError, match=r"answered 400.*unknown voice 'x'"):
            await run_command(*flags, "--options", '{"voice": "x"}')
        with pytest.raises(StartupError, match="transcriptions answered 404"):
            await measure(str(http.base_url), Transcription(clip_seconds=1, rounds=1, runs=1), [2])
        await wait_until_idle(engine)


@pytest.mark.slow
async def test_idle_time_is_read_under_load_and_a_refusal_ends_the_run(monkeypatch):
    monkeypatch.setattr(gpu_idle, "PERIOD_SECONDS", 0)
    work = Completions(prompt_tokens=8, output_tokens=12, rounds=1, runs=2)
    open_requests, seen, post = set(), [], Load._post

    async def counted(load, route, body):
        open_requests.add(id(body))
        try:
            return await post(load, route, body)
        finally:
            open_requests.remove(id(body))

    def utilization(device):
        seen.append(len(open_requests))
        return 98

    monkeypatch.setattr(Load, "_post", counted)
    monkeypatch.setattr("torch.cuda.utilization", utilization)
    weights = f"random:{ROOT}/benchmarks/models/llama-thin"
    async with (
        engine_for("llama", weights) as engine,
        client_of(engine) as http,
        connected(str(http.base_url)) as load,
    ):
        runs = await gpu_idle.measure(load, work, concurrency=4, seconds=1)
        assert not open_requests
        with pytest.raises(ExceptionGroup) as failure:
            await gpu_idle.measure(load, replace(work, options={"top_p": 7}), 4, seconds=1)
    assert failure.group_contains(StartupError, match="answered 400")
    assert [run["idle"] for run in runs] == pytest.approx([0.02, 0.02])
    assert all(run["tokens_per_second"] > 0 for run in runs)
    assert max(seen) == 4


def test_tokens_that_come_in_one_event_are_reported_and_never_shorten_the_gap():
    event, end = b'data: {"text":"a"}\n\n', b'data: {"usage":{"completion_tokens":4}}\n\n'
    work = Completions(output_tokens=4, rounds=1, runs=1)

    def gap_and_tokens(*arrivals):
        reads = [(at, event * events) for at, events in arrivals]
        figures = work.figures([[*reads, (9, end + b"data: [DONE]\n\n")]], seconds=1)
        return figures["between_tokens_ms"], figures["tokens_per_event"]

    assert gap_and_tokens((1, 1), (2, 1), (4, 2)) == (1000, 1)
    assert gap_and_tokens((2, 1), (4, 1)) == (2000, 2)


def stream(*pieces):
    """The reads of a WAV file whose header comes at once, then (arrival, seconds of sound)."""
    with wave.open(header := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 1000, 0, "NONE", ""))
    return [(0.0, header.getvalue()), *((at, bytes(round(2000 * s))) for at, s in pieces)]


def test_a_stream_is_dry_when_a_piece_comes_after_the_sound_before_it_has_played():
    replies = [
        stream((0.1, 0.5), (0.59, 0.5), (1.09, 1)),
        stream((0.2, 0.5), (0.3, 0.5), (1.21, 1)),
        # Sound that came early makes up for a long gap.
        stream((0.3, 0.1), (0.35, 1.8), (2.1, 0.1)),
        stream((5, 2)),
    ]
    assert Speech(rounds=1, runs=1).figures(replies, seconds=4) == {
        "audio_seconds_per_second": 2,
        "first_audio_ms": 250,
        "first_audio_p99_ms": 5000,
        "never_dry": 0.75,
        "utterance_seconds": 2,
    }


def test_replies_of_the_wrong_length_give_no_figure():
    fixed, listening = Speech(output_tokens=7, rounds=1, runs=1), Transcription(rounds=1, runs=1)
    full, short = ([(0.5, b'{"usage": {"output_tokens": %d}}' % count)] for count in (100, 99))
    assert listening.figures([full] * 4, seconds=2)["times_real_time"] == 60
    for work, replies, reason in [
        (fixed, [stream((1, 2)), stream((1, 1))], "should be alike"),
        (fixed, [stream()], "not a WAV file with sound"),
        (listening, [full, short], "99 tokens, not 100"),
        (listening, [[(0.5, b"Hello")]], "no count of its tokens"),
    ]:
        with pytest.raises(StartupError, match=reason):
            work.figures(replies, seconds=1)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--workload speech --clip-seconds 3", "takes no --clip-seconds"),
        ("--words 3", "takes no --words"),
        ("--workload transcription --checkpoint .", "takes no --checkpoint"),
        ("--prefix-tokens 200", "between 0 and --prompt-tokens"),
    ],
)
async def test_a_flag_that_would_be_ignored_is_refused(flags, reason):
    with pytest.raises(StartupError, match=reason):
        await run_command(*flags.split(), "--url", "unused")


@pytest.mark.slow
def test_a_speech_script_fills_its_place_on_the_page(tmp_path):
    command = [sys.executable, "-m", "benchmarks.speech", "qwen3-asr", "--weights=tiny", "--brief"]
    command += ["--layout=split", "--output", tmp_path / "qwen3-asr.json"]
    subprocess.run(command, check=True, cwd=ROOT)
    [row] = json.loads((tmp_path / "qwen3-asr.json").read_text())["rows"]
    assert row["times_real_time"] > 0 < row["baseline"]["times_real_time"]
    for stored in RESULTS.glob("*.json"):
        if not (tmp_path / stored.name).exists():
            (tmp_path / stored.name).symlink_to(stored)
    page = render(tmp_path)
    assert f"| split | 2 | {row['times_real_time']:,.0f} |" in page
    assert page.count("Qwen3-ASR 1.7B") == 1


@pytest.mark.parametrize("script", [metrics_cost, speech, start_times, whisper_throughput])
async def test_a_trial_run_cannot_land_among_the_results(script, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["x", "--weights=tiny", *["kokoro"] * (script is speech)])
    with pytest.raises(StartupError, match="give --output"):
        await script.main()


def test_the_floor_counts_the_weights_once_and_the_cache_per_row():
    assert Floor(6_000, 10, copy_bytes_per_second=2e6).step_ms(rows=4, context=50) == 4


def test_the_performance_page_shows_the_recorded_results():
    assert PAGE.read_text() == render()
    assert CHART.read_text() == chart.draw(RESULTS)


def test_a_bar_is_the_fastest_layout_at_the_highest_concurrency(tmp_path):
    rows = [
        {"concurrency": size, "times_real_time": speed, "baseline": {"times_real_time": 100}}
        for size, speed in [(1, 900), (8, 250), (8, 200)]
    ]
    (tmp_path / "qwen3-asr.json").write_text(json.dumps({"card": "NVIDIA H200", "rows": rows}))
    bar = chart.Bar("Qwen3-ASR, 8 requests, H200", 2.5, "250 times real time")
    assert list(chart.bars(tmp_path)) == [bar]
