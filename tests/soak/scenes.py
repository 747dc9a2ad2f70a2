"""The servers of a soak, and what each is asked."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from tests.support.samples import circle, encoded, recording, tone

# Of tests.toys.listener, which this process leaves alone since it imports torch.
ECHO_RATE, ECHO_FRAME = 8000, 80
_WORDS = "a the red bird sings on every cold morning while we walk to town and back".split()  # noqa: SIM905
_OPENINGS = ("", "Answer in a few plain words, please. ")
# The mean difference, in steps of 16-bit PCM. Other speech differs by thousands.
_ROUNDING = 32
TEXT_WAYS = ("generate", "chat", "socket")


@dataclass
class Answer:
    text: str = ""
    pcm: bytes = b""
    # If the request asked for log-probabilities.
    tokens: list = field(default_factory=list)
    # Of an answer learnt in bfloat16: per token, the others that came within rounding of it.
    rivals: list = field(default_factory=list, repr=False)
    # Through Dynamo or Triton, with log-probabilities: per token, its lead over the next best.
    gaps: list = field(default_factory=list, repr=False)

    def forks_at_a_tie(self, learnt):
        """Whether the first token that differs is a rival. What follows it cannot be judged."""
        places = zip(self.tokens, learnt.tokens, learnt.rivals, strict=False)
        verdicts = (ours in rivals for ours, theirs, rivals in places if ours != theirs)
        return len(self.tokens) == len(learnt.tokens) and next(verdicts, False)

    def matches(self, other):
        """Text must be equal. Sound may differ by rounding, which a random codec amplifies."""
        ours, theirs = (np.frombuffer(a.pcm, "<i2").astype(int) for a in (self, other))
        same_sizes = (self.text, len(ours)) == (other.text, len(theirs))
        return same_sizes and np.abs(ours - theirs).sum() <= _ROUNDING * len(ours)


@dataclass
class Question:
    kind: str
    text: str
    options: dict
    # Each a modality and the file's content.
    files: list = field(default_factory=list)
    outputs: tuple = ("text",)
    ways: tuple = TEXT_WAYS
    answer: Answer | None = None


@dataclass
class Scene:
    name: str
    # Of all requests.
    share: float
    config: dict
    questions: Callable
    # The counter that shows its cache to have run short.
    preemptions: str | None
    # Only text can be judged in bfloat16.
    only_text: bool = False
    # It also runs behind Dynamo and Triton.
    everywhere: bool = False


def _sentence(random, most=8):
    return random.choice(_OPENINGS) + " ".join(random.choices(_WORDS, k=random.randint(1, most)))


def _greedy(random, most):
    return {"temperature": 0, "ignore_eos": True, "max_output_tokens": random.randint(2, most)}


def _pictures():
    """The last is large enough to wait in the upload folder."""
    noise = np.random.default_rng(0).integers(0, 256, (60, 60, 3), np.uint8)
    return [
        encoded(circle("red", (64, 64))),
        encoded(circle("blue", (96, 64)), "JPEG"),
        encoded(circle("green", (200, 160)), "WEBP"),
        encoded(Image.fromarray(noise).resize((600, 600)), "BMP"),
    ]


def _omni_questions(random):
    sounds = [recording(tone(0.3)), recording(tone(1.2, 22_050, 300), 22_050, "FLAC")]
    files = [[("image", data)] for data in _pictures()] + [[("audio", data)] for data in sounds]
    for _ in range(12):
        yield Question("text", _sentence(random), _greedy(random, 24))
    for attached in [*files, *files[-2:], files[0] + files[-1]]:
        yield Question(attached[0][0], _sentence(random, 3), _greedy(random, 12), attached)
    for attached in ([], [], files[1], files[-2]):
        speech = {"talker_temperature": 0, "talker_max_output_tokens": random.randint(1, 4)}
        options = _greedy(random, 6) | speech
        yield Question("spoken reply", _sentence(random, 3), options, attached, ("text", "audio"))
    for voice in ("ethan", "chelsie", "aiden"):
        options, ways = _greedy(random, 4) | {"voice": voice}, ("generate", "speech", "socket")
        yield Question("speech", _sentence(random, 3), options, [], ("audio",), ways)


def _text_questions(random):
    for _ in range(16):
        yield Question("text", _sentence(random, 14), _greedy(random, 32))


def _smolvlm_questions(random):
    yield from _text_questions(random)
    for data in _pictures()[:3]:
        yield Question("image", _sentence(random, 3), _greedy(random, 16), [("image", data)])


def _echo_questions(random):
    # The last reply has 4 MB, so that a slow reader fills the sockets' buffers.
    for frames, times in [(random.randint(1, 12), 1) for _ in range(14)] + [(6, 300), (25, 1000)]:
        samples = np.array(random.choices(range(-9000, 9000), k=frames * ECHO_FRAME), "<i2")
        echo = np.tile(-samples.reshape(frames, -1), times)
        files = [("audio", recording(samples, ECHO_RATE))]
        ways = ("live", "live", "generate")
        yield Question(
            "echo", "", {"times": times}, files, ("audio",), ways, Answer("", echo.tobytes())
        )


def _on_two_workers(first, second):
    groups = [{"ranks": [rank], **group} for rank, group in enumerate((first, second))]
    return {"node_groups": groups, "rank_devices": {1: 0}, "max_batch_tokens": 96}


_OMNI = _on_two_workers(
    {"node_names": ["audio_encoder", "vision_encoder", "Thinker"]},
    {"node_names": ["Talker", "Code2Wav"]},
) | {
    "model": "qwen3_omni",
    "resources": {"thinker_kv": {"max_num_pages": 9}, "talker_kv": {"max_num_pages": 16}},
}
_SMOLVLM = _on_two_workers(
    {"node_names": ["vit_encoder", "LLM"], "graph_walks": ["prefill"]},
    {"node_names": ["LLM"], "graph_walks": ["decode"]},
) | {
    "model": "smolvlm",
    "resources": {"kv_cache": {"max_num_pages": 15, "cpu_offload_pages": 8}},
}
_LLAMA = {
    "model": "llama",
    "max_batch_tokens": 96,
    "resources": {"kv_cache": {"max_num_pages": 15}},
}
# A live call is refused where another request would wait, so this has places for all.
_ECHO = {"model": "echo", "device": "cpu", "max_concurrent_requests": 256}

SCENES = {
    scene.name: scene
    for scene in (
        Scene("qwen3_omni", 0.4, _OMNI, _omni_questions, "recomputes", everywhere=True),
        Scene(
            "smolvlm",
            0.3,
            _SMOLVLM,
            _smolvlm_questions,
            "offloads",
            only_text=True,
            everywhere=True,
        ),
        Scene("llama", 0.15, _LLAMA, _text_questions, "recomputes", only_text=True),
        Scene("echo", 0.15, _ECHO, _echo_questions, None),
    )
}
