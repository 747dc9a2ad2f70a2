"""Asks a question through Dynamo's frontend or Triton's HTTP routes."""

import base64
import json
from dataclasses import replace

from tests.soak.client import WAYS, Refused, chat_content, post
from tests.soak.scenes import Answer
from tests.soak.server import MODEL
from tests.support.samples import b64

_WAV_HEADER_BYTES = 44


def through(frontend, question):
    """The question, with the ways that it can take there."""
    if frontend == "dynamo":
        way = "dynamo chat" if "text" in question.outputs else "dynamo speech"
        return replace(question, ways=(way,))
    if frontend == "triton":
        return replace(question, ways=("triton", "triton", "triton unary"))
    return question


def _events(body, streams):
    lines = [line[6:] for line in body.split(b"\n") if line.startswith(b"data: {")]
    events = [json.loads(event) for event in (lines if streams else [body])]
    for error in filter(None, (event.get("error") for event in events)):
        raise Refused(error.get("code") if isinstance(error, dict) else None, error)
    return events


def _gap(logprobs):
    best, second = sorted(logprobs, reverse=True)[:2]
    return best - second


async def _dynamo_chat(link, question, manner):
    options = dict(question.options)
    asked = {"model": MODEL, "stream": manner.streams}
    asked["messages"] = [{"role": "user", "content": chat_content(question)}]
    # The frontend acts on these itself.
    asked |= {name: options.pop(name) for name in ("ignore_eos", "n") if name in options}
    if "logprobs" in options:
        asked |= {"logprobs": True, "top_logprobs": options.pop("logprobs")}
    if "audio" in question.outputs:
        asked |= {"modalities": ["text", "audio"], "audio": {"voice": "ethan", "format": "pcm16"}}
    asked["mm_processor_kwargs"] = options
    body, answer = await post(link, manner, "/v1/chat/completions", json=asked), Answer()
    for choice in (c for event in _events(body, manner.streams) for c in event["choices"]):
        content = choice["delta" if manner.streams else "message"].get("content") or ""
        for part in [{"text": content}] if isinstance(content, str) else content:
            answer.text += part.get("text", "")
            if "audio_url" in part:
                answer.pcm += base64.b64decode(part["audio_url"]["url"].partition(",")[2])
        for entry in (choice.get("logprobs") or {}).get("content") or ():
            answer.gaps.append(_gap(top["logprob"] for top in entry["top_logprobs"]))
    return answer


async def _dynamo_speech(link, question, manner):
    asked = {"model": MODEL, "input": question.text, "response_format": "pcm"}
    return Answer("", await post(link, manner, "/v1/audio/speech", json=asked | question.options))


async def _triton(link, question, manner):
    unary = manner.way == "triton unary"
    streams = manner.streams and not unary
    asked = {"text_input": question.text, "sampling_parameters": json.dumps(question.options)}
    asked |= {"stream": streams, "output_modalities": list(question.outputs)}
    asked |= {"apply_chat_template": True} if question.text else {}
    asked |= {"return_base64": True} if "audio" in question.outputs else {}
    asked |= {"return_logprobs": True} if "logprobs" in question.options else {}
    for modality, data in question.files:
        asked.setdefault(modality, []).append(b64(data))
    path = f"/v2/models/{MODEL}{'_unary' * unary}/generate{'_stream' * streams}"
    answer = Answer()
    for event in _events(await post(link, manner, path, json=asked), streams):
        answer.text += "".join(event.get("text_output", ""))
        answer.pcm += base64.b64decode(event.get("audio_base64", ""))[_WAV_HEADER_BYTES:]
        if isinstance(logprobs := event.get("logprobs"), str):
            for top in json.loads(logprobs):
                answer.gaps.append(_gap(entry["logprob"] for entry in top.values()))
    return answer


WAYS |= {"dynamo chat": _dynamo_chat, "dynamo speech": _dynamo_speech}
WAYS |= {"triton": _triton, "triton unary": _triton}
