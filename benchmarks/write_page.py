"""Writes docs/performance.md from method.md and the files in results/."""

import json
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"

# A column appears when a result's rows have its key.
_COLUMNS = {
    "layout": ("Layout", "{}"),
    "concurrency": ("Open requests", "{}"),
    "tokens_per_second": ("Tokens/s", "{:,.1f}"),
    "first_token_ms": ("First token, ms", "{:,.1f}"),
    "unshared_first_token_ms": ("With nothing shared, ms", "{:,.1f}"),
    "times_real_time": ("Times real time", "{:,.0f}"),
    "between_tokens_ms": ("Between tokens, ms", "{:.2f}"),
    "floor_ms": ("Floor, ms", "{:.2f}"),
    "share": ("Share", "{:.3f}"),
    "baseline": ("transformers, tokens/s", "{0[tokens_per_second]:,.1f} ({0[setting]})"),
}


def _section(result: dict[str, Any]) -> str:
    columns = {key: column for key, column in _COLUMNS.items() if key in result["rows"][0]}
    table = [[title for title, _ in columns.values()], ["---"] * len(columns)]
    table += [
        [form.format(row[key]) for key, (_, form) in columns.items()] for row in result["rows"]
    ]
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    return "\n".join(
        [
            *(f"| {' | '.join(cells)} |" for cells in table),
            f"\n{result['card']}; commit {result['commit']}; {versions}.\n",
            f"```bash\n{result['command']}\n```",
        ]
    )


def render() -> str:
    results = (HERE / "results").glob("*.json")
    sections = {path.stem: _section(json.loads(path.read_text())) for path in results}
    notice = "<!-- Written by benchmarks/write_page.py. Edit benchmarks/method.md. -->\n"
    return notice + (HERE / "method.md").read_text().format_map(sections)


if __name__ == "__main__":
    PAGE.write_text(render())
