"""The README's chart: each GPU result over its baseline's."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

# By result file. One that is missing gets no bar.
MODELS = {
    "llama-3b-decode": "Llama 3B",
    "qwen3-5": "Qwen3.5 0.8B",
    "orpheus": "Orpheus",
    "kokoro": "Kokoro",
    "qwen3-tts": "Qwen3-TTS",
    "whisper-turbo": "Whisper turbo",
    "qwen3-asr": "Qwen3-ASR",
    "vjepa2": "V-JEPA 2",
}
UNITS = {
    "tokens_per_second": "tokens/s",
    "audio_seconds_per_second": "audio s/s",
    "times_real_time": "times real time",
    "requests_per_second": "requests/s",
}
WIDTH, LABELS, LONGEST_BAR, LINE = 780, 270, 310, 26


@dataclass(frozen=True)
class Bar:
    label: str
    gain: float
    speed: str


def bars(results: Path) -> Iterator[Bar]:
    """A model's fastest layout at its highest concurrency, on the first of its workloads."""
    for name, model in MODELS.items():
        if not (path := results / f"{name}.json").exists():
            continue
        result = json.loads(path.read_text())
        if rows := [row for row in result["rows"] if "baseline" in row]:
            rows = [row for row in rows if row.get("work") == rows[0].get("work")]
            [figure] = UNITS.keys() & rows[0].keys()
            *_, best = sorted(rows, key=lambda row: (row["concurrency"], row[figure]))
            card = result["card"].removeprefix("NVIDIA ").split()[0]
            yield Bar(
                f"{model}, {best['concurrency']} requests, {card}",
                best[figure] / best["baseline"][figure],
                f"{best[figure]:,.0f} {UNITS[figure]}",
            )


def draw(results: Path) -> str:
    shown = list(bars(results))
    scale, height = LONGEST_BAR / max(bar.gain for bar in shown), LINE * (len(shown) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="14">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-weight="bold">'
        "Throughput over HTTP, as a multiple of the model's own library with no server</text>",
    ]
    for number, bar in enumerate(shown):
        y, length = LINE * (number + 2), round(bar.gain * scale)
        parts += [
            f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{escape(bar.label)}</text>',
            f'<rect x="{LABELS}" y="{y - 14}" width="{length}" height="18" fill="#2f6fdb"/>',
            f'<text x="{LABELS + length + 8}" y="{y}">{bar.gain:.1f}x: {bar.speed}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
