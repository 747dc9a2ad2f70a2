"""A request that suits any family, and its answer from /generate."""

import base64
import io
import json
from dataclasses import dataclass, field

import numpy as np
import soundfile
from PIL import Image

from mstar.integrations.kserve.signature import numeric_options
from tests.support.samples import circle, encoded, recording, tone
from tests.support.videos import video

TEXT = "Tell me about this. Be brief."
PICTURE, SOUND = encoded(circle("red", (80, 60))), recording(tone(1.5) * tone(1.5, hertz=3))
FILES = {"image": PICTURE, "audio": SOUND, "video": video(16)}
# Each family gets those that its options have.
OPTION_SETS = [
    {"max_output_tokens": 40, "temperature": 0, "seed": 1},
    {"max_output_tokens": 30, "temperature": 1.5, "top_p": 0.9, "seed": 4, "ignore_eos": True}
    | {"rollout_horizon": 2, "stream_rollout": True}
    | {"actions": [[1 / 64] * 7] * 20, "states": [[1 / 8] * 7] * 20, "robot_state": [0.25, -0.5]},
]
# For a family whose first output is not pictures. A cached prefix would change the rounding.
DRAWING = {"seed": 2, "num_timesteps": 5, "prefix_cache": False}


@dataclass
class Reply:
    """Text, samples, pixels or floats, and the token counts where the route gives them."""

    output: bytes
    usage: tuple[int, int] | None = field(default=None, compare=False)


@dataclass
class Ask:
    name: str
    modality: str
    files: dict[str, bytes]
    text: str
    options: dict
    # The options that go to KServe and Triton as tensors of their own.
    typed: dict
    adapter: str = ""

    @classmethod
    def fitting(cls, name, family, options):
        takes, known = family.input_modalities, family.options_type.__struct_fields__
        files = {kind: file for kind, file in FILES.items() if kind in takes}
        if takes[0] == "video":
            files = {"video": files["video"]}
        elif files.keys() > {"video"}:
            del files["video"]
        if family.output_modalities[0] == "image":
            # Dynamo's image routes carry no other file.
            files.pop("audio", None)
        # A recogniser would take the text for a hint.
        text = "" if "transcription" in family.tasks or "text" not in takes else TEXT
        options = {key: value for key, value in options.items() if key in known}
        typed = {
            key: np.array(options[key], form.dtype, ndmin=len(form.dims))
            for key, form in numeric_options(family).items()
            if key in options
        }
        options |= {key: array.tolist() for key, array in typed.items()}
        return cls(name, family.output_modalities[0], files, text, options, typed)


def pixels(png):
    return np.array(Image.open(io.BytesIO(png))).tobytes()


def samples(wav):
    return soundfile.read(io.BytesIO(wav), dtype="int16")[0].tobytes()


def counts(usage):
    return usage["prompt_tokens"], usage["completion_tokens"]


async def from_generate(http, ask):
    form = {
        "text": ask.text,
        "model": ask.adapter,
        "output_modalities": ask.modality,
        "model_kwargs": json.dumps(ask.options),
    }
    files = [("files", (kind, file)) for kind, file in ask.files.items()]
    fields = [(name, (None, value)) for name, value in form.items()]
    response = await http.post("/generate", files=fields + files, timeout=300)
    assert response.is_success, response.text
    lines = [json.loads(line) for line in response.text.splitlines()]
    pieces = [base64.b64decode(line["data"]) for line in lines if line["data"]]
    output = b"".join(map(pixels, pieces) if ask.modality == "image" else pieces)
    return Reply(output, counts(lines[-1]["metadata"]["usage"]))
