"""Ask a question through Dynamo, perhaps about a picture or a recording, and stream the reply."""

import argparse
import base64
import mimetypes
from pathlib import Path
from typing import Any

from openai import OpenAI


def part_for(path: Path) -> dict[str, Any]:
    kind = mimetypes.guess_type(path)[0] or ""
    data = base64.b64encode(path.read_bytes()).decode()
    if kind.startswith("audio/"):
        return {"type": "input_audio", "input_audio": {"data": data, "format": path.suffix[1:]}}
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="")
parser.add_argument("--file", type=Path)
parser.add_argument("--url", default="http://localhost:8000")
arguments = parser.parse_args()

client = OpenAI(base_url=f"{arguments.url}/v1", api_key="unused")
content: Any = arguments.question
if arguments.file:
    content = [part_for(arguments.file), {"type": "text", "text": content}]
for event in client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": content}],
    max_tokens=64,
    stream=True,
):
    for choice in event.choices:
        print(choice.delta.content or "", end="", flush=True)
print()
