"""Draws the requests of a soak from a seed, sends them, and judges each outcome."""

import asyncio
import re
import socket
import time
from collections import Counter
from dataclasses import replace

from websockets.exceptions import WebSocketException

from tests.soak.client import Left, Manner, Refused, ask, generate, joined, logprobs_of
from tests.soak.frontends import through

CLIENTS = 12
# A busy machine may overrun a shorter timeout. To overrun this one, a request must be stuck.
AMPLE_SECONDS = 30
# Past the server's own timeout.
_HANG_SECONDS = 60
# A change of batch moves the gap between two log-probabilities by far less than this.
_NEAR_TIE = {"float32": 1e-3, "bfloat16": 0.2}
_BROKEN = (OSError, WebSocketException)


async def learn_answers(port, questions, dtype):
    """Ask each alone, with no prefix cache.

    In float32 the few whose answer hangs on a near tie are dropped. In bfloat16 nearly all do, so
    the ties are noted, and the questions ask for their tokens' ids by the routes that give them.
    """
    clear = []
    for question in questions:
        chunks = [] if question.answer else await _ask_alone(port, question)
        rivals = [_rivals(entry, _NEAR_TIE[dtype]) for entry in logprobs_of(chunks)]
        if dtype == "bfloat16":
            answer, options = replace(joined(chunks), rivals=rivals), {"logprobs": 1}
            options, ways = question.options | options, ("generate", "socket")
            clear.append(replace(question, answer=answer, options=options, ways=ways))
        elif not any(rivals):
            clear.append(replace(question, answer=question.answer or joined(chunks)))
    assert len(clear) > len(questions) / 2
    assert all(question.answer.text or question.answer.pcm for question in clear)
    return clear


async def learn_answers_through(frontend, port, questions):
    """As `learn_answers` does in float32, by the routes of Dynamo or Triton."""

    async def ask_alone(question, **options):
        question = replace(question, options=question.options | {"prefix_cache": False} | options)
        return await ask(port, question, Manner(question.ways[0]))

    clear = []
    for question in (through(frontend, question) for question in questions):
        if "text" in question.outputs:
            options = {k: v for k, v in question.options.items() if not k.startswith("talker_")}
            mute = replace(question, outputs=("text",), options=options)
            scored = await ask_alone(mute, logprobs=2)
            if min(scored.gaps) <= _NEAR_TIE["float32"]:
                continue
        clear.append(replace(question, answer=await ask_alone(question)))
    assert len(clear) > len(questions) / 2
    assert all(question.answer.text or question.answer.pcm for question in clear)
    return clear


def _rivals(entry, margin):
    near = {token for token, logprob in entry["top"] if logprob >= entry["logprob"] - margin}
    return near - {entry["token_id"]}


async def _ask_alone(port, question, tries=30):
    extra = {"prefix_cache": False} | ({"logprobs": 20} if "text" in question.outputs else {})
    with socket.create_connection(("127.0.0.1", port)) as link:
        link.setblocking(False)
        try:
            return await generate(
                link, replace(question, options=question.options | extra), Manner()
            )
        except Refused as refusal:
            # A GPU compiles kernels for its first requests.
            if refusal.status != 504 or not tries:
                raise
    return await _ask_alone(port, question, tries - 1)


def draw(random, questions, number):
    """A question, and how to ask it. One that is bad has no answer."""
    question = random.choice(questions)
    manner = Manner(random.choice(question.ways), streams=random.random() < 0.5)
    chance = random.random()
    if number % 3 == 0:
        manner.leaves_while = random.choice(("sending", "waiting", "waiting", "reading", "reading"))
        manner.patience, manner.resets = random.random(), random.random() < 0.5
        manner.streams |= manner.leaves_while == "reading"
        if manner.leaves_while == "waiting":
            manner.patience *= random.choice((0.005, 0.05, 0.3))
    elif chance < 0.1:
        manner.reads_slowly = True
    elif chance < 0.2:
        question = replace(_spoil(random, question), answer=None)
        manner.way = "generate" if manner.way == "live" else manner.way
    elif chance < 0.22:
        manner.falls_silent = manner.way == "live"
    return question, manner


def _spoil(random, question):
    if not question.files:
        wrong = random.choice([{"max_output_tokens": 0}, {"temperture": 1}, {"top_p": "high"}])
        return replace(question, options=question.options | wrong)
    modality, data = question.files[0]
    junk = random.choice([data[:10], data[:4] + bytes(300), b"<html>Not found</html>", b""])
    return replace(question, files=[(modality, junk)])


class Traffic:
    """`outcomes` counts what came of the requests, and `faults` lists what never should."""

    def __init__(self, port, questions, random, timeout, frontend):
        self._frontend = frontend
        self._port, self._questions, self._random, self._timeout = port, questions, random, timeout
        self.outcomes, self.faults = Counter(), []
        self.sent = 0
        # Set while the server is being brought down, to a pattern for its reason.
        self.expected_failure = None
        # Requests that began before this may have met a stopped worker.
        self.stalled_until = 0.0

    @property
    def answered(self):
        return self.outcomes["right"] + self.outcomes["right up to a tie"]

    async def send(self, count, until=lambda: False):
        last = self.sent + count

        async def client():
            while self.sent < last and not until():
                self.sent += 1
                number = self.sent
                question, manner = draw(self._random, self._questions, number)
                outcome, is_fault = await self._try(question, manner)
                self.outcomes["wrong" if is_fault else outcome] += 1
                if is_fault:
                    self.faults.append(f"request {number} ({question.kind}, {manner}): {outcome}")

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def _try(self, question, manner):
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._timeout + _HANG_SECONDS):
                answer = await ask(self._port, question, manner)
        except Left:
            return "aborted", False
        except TimeoutError:
            return "it hung", True
        except Refused as refusal:
            return self._judge(refusal, question, manner, began)
        except _BROKEN as error:
            await asyncio.sleep(0.1)
            return ("no server", False) if self.expected_failure else (repr(error), True)
        if question.answer and answer.forks_at_a_tie(question.answer):
            return "right up to a tie", False
        if not (question.answer and answer.matches(question.answer)):
            return f"got {answer!r:.200} and not {question.answer!r:.200}", True
        return "right", False

    def _judge(self, refusal, question, manner, began):
        status, is_mute = refusal.status, "broken off" in str(refusal)
        is_ours = any(re.search(p, str(refusal)) for p in ("timed out", self.expected_failure) if p)
        if self._frontend == "triton" and status in (400, None):
            # It gives every error as a 400, or as an event with no status.
            status = None if is_ours else 400
        elif self._frontend == "dynamo" and status in (500, 503):
            # It hides the reason, and gives a timeout as a 500.
            status, is_mute = 504 if status == 500 else 503, True
        if status == 400 and not question.answer:
            return "refused", False
        # The server's loop reads its clock only once a turn.
        is_late = time.monotonic() - began > 0.9 * self._timeout
        if is_late and status in (504, None) and ("timed out" in str(refusal) or is_mute):
            if manner.falls_silent or began < self.stalled_until:
                return "timed out", False
            return "timed out with no stall", self._timeout >= AMPLE_SECONDS
        cause = self.expected_failure
        if cause and status in (503, None) and (re.search(cause, str(refusal)) or is_mute):
            return "unavailable", False
        if cause and self._frontend != "standalone" and status in (400, 404, 504):
            # The frontend has let go of the model, and has its own ways to say so.
            return "no model", False
        return str(refusal), True
