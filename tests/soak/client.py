"""Asks a question by one of the server's routes, as a good client or a bad one."""

import asyncio
import base64
import contextlib
import json
import secrets
import socket
import struct
from dataclasses import dataclass

import h11
import httpx
import msgspec
from websockets.asyncio.client import connect

from tests.soak.scenes import ECHO_RATE, Answer
from tests.support.samples import b64

_WAV_HEADER_BYTES = 44


class Refused(Exception):
    """`status` is None where the route has no place for one after its start."""

    def __init__(self, status, reason):
        super().__init__(f"{status}: {reason}")
        self.status = status


class Left(Exception):
    """The client hung up, as it had planned."""


@dataclass
class Manner:
    way: str = "generate"
    streams: bool = False
    reads_slowly: bool = False
    # It never ends a live call's input.
    falls_silent: bool = False
    # "sending", "waiting" or "reading".
    leaves_while: str | None = None
    # How much of the request it sends before that, or how long it waits.
    patience: float = 0.0
    # It leaves with a reset rather than an orderly close.
    resets: bool = False

    def leave_if(self, doing):
        if self.leaves_while == doing:
            raise Left

    @contextlib.asynccontextmanager
    async def waiting(self):
        try:
            async with asyncio.timeout(self.patience if self.leaves_while == "waiting" else None):
                yield
        except TimeoutError:
            raise Left from None

    async def pause(self, reads):
        if self.reads_slowly and reads < 6:
            await asyncio.sleep(0.05)


async def ask(port, question, manner):
    """The answer. Raises `Refused`, `Left`, or `OSError` if the connection breaks."""
    with socket.socket() as link:
        link.setblocking(False)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", manner.resets, 0))
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(link, ("127.0.0.1", port))
        return await WAYS[manner.way](link, question, manner)


async def post(link, manner, path, **content):
    """The reply's body."""
    request = httpx.Request("POST", f"http://localhost{path}", **content)
    loop, http = asyncio.get_running_loop(), h11.Connection(h11.CLIENT)
    head = h11.Request(method="POST", target=path, headers=request.headers.raw)
    sent = b"".join(map(http.send, (head, h11.Data(request.read()), h11.EndOfMessage())))
    if manner.leaves_while == "sending":
        await loop.sock_sendall(link, sent[: int(len(sent) * manner.patience)])
        raise Left
    await loop.sock_sendall(link, sent)
    status, parts = None, []
    async with manner.waiting():
        while not isinstance(event := _next_event(http), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                await manner.pause(len(parts))
                http.receive_data(
                    await loop.sock_recv(
                        link, 256 if manner.reads_slowly and len(parts) < 6 else 1 << 18
                    )
                )
            elif isinstance(event, h11.Response):
                status = event.status_code
            else:
                parts.append(event.data)
                if status == 200:
                    manner.leave_if("reading")
    if status != 200:
        raise Refused(status, b"".join(parts).decode(errors="replace"))
    return b"".join(parts)


def _next_event(http):
    try:
        return http.next_event()
    except h11.RemoteProtocolError as error:
        if http.their_state is h11.ERROR and "chunked" in str(error):
            raise Refused(None, "the reply was broken off") from None
        raise ConnectionError(str(error)) from None


async def generate(link, question, manner):
    """The chunks of /generate."""
    fields = {
        "text": question.text,
        "output_modalities": ",".join(question.outputs),
        "model_kwargs": json.dumps(question.options),
        "streaming": json.dumps(manner.streams),
    }
    files = [("files", ("upload", data)) for _, data in question.files]
    body = await post(link, manner, "/generate", data=fields, files=files)
    if manner.streams:
        chunks = [json.loads(line) for line in body.splitlines()]
    else:
        outputs = json.loads(body)["outputs"]
        chunks = [chunk | {"modality": name} for name in outputs for chunk in outputs[name]]
    return [chunk | {"data": base64.b64decode(chunk["data"])} for chunk in chunks]


def joined(chunks):
    if chunks and chunks[-1]["modality"] == "error":
        raise Refused(chunks[-1]["metadata"]["status"], chunks[-1]["data"].decode())
    text, pcm = (
        b"".join(c["data"] for c in chunks if c["modality"] == m) for m in ("text", "audio")
    )
    return Answer(text.decode(), pcm, [entry["token_id"] for entry in logprobs_of(chunks)])


def logprobs_of(chunks):
    return [entry for chunk in chunks for entry in chunk["metadata"].get("logprobs", ())]


async def _generate(link, question, manner):
    return joined(await generate(link, question, manner))


def chat_content(question):
    files = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64(data)}"}}
        if modality == "image"
        else {"type": "input_audio", "input_audio": {"data": b64(data), "format": "wav"}}
        for modality, data in question.files
    ]
    return [*files, {"type": "text", "text": question.text}]


async def _chat(link, question, manner):
    turn = {"role": "user", "content": chat_content(question)}
    asked = {"messages": [turn], "stream": manner.streams} | question.options
    if speaks := "audio" in question.outputs:
        asked |= {"modalities": ["text", "audio"], "audio": {"voice": "ethan", "format": "pcm16"}}
    body = await post(link, manner, "/v1/chat/completions", json=asked)
    events = (
        body.removesuffix(b"data: [DONE]\n\n").split(b"\n\n")[:-1] if manner.streams else [body]
    )
    answer = Answer()
    for event in (json.loads(event.removeprefix(b"data: ")) for event in events):
        if error := event.get("error"):
            raise Refused(None, error["message"])
        message = event["choices"][0]["delta" if manner.streams else "message"]
        answer.text += message.get("content") or ""
        if speaks:
            answer.pcm += base64.b64decode((message.get("audio") or {}).get("data", ""))
    return answer


async def _speech(link, question, manner):
    asked = {"input": question.text, "response_format": "pcm", "stream": manner.streams}
    return Answer("", await post(link, manner, "/v1/audio/speech", json=asked | question.options))


async def _over_socket(link, question, manner):
    name = {"request_id": secrets.token_hex(8)}
    opening = name | {"output_modalities": list(question.outputs), "model_kwargs": question.options}
    if manner.way == "live":
        pcm, bare = question.files[0][1][_WAV_HEADER_BYTES:], {"sample_rate": ECHO_RATE}
        pieces = [pcm[start : start + 500] for start in range(0, len(pcm), 500)]
        appends = [{"append": {"files": [{"data": p}], "model_kwargs": bare}} for p in pieces]
        ending = [] if manner.falls_silent else [{"end_input": True}]
        messages = [opening, *(name | message for message in appends + ending)]
    else:
        files = [{"name": "upload", "data": data} for _, data in question.files]
        messages = [opening | {"text": question.text, "files": files, "streaming": manner.streams}]
    options = {"compression": None, "max_size": None, "max_queue": 1, "open_timeout": None}
    chunks = []
    line = await connect(
        "ws://localhost/generate/ws", sock=link.dup(), ping_interval=None, **options
    )
    try:
        for sent, message in enumerate(messages, 1):
            await line.send(msgspec.msgpack.encode(message))
            if sent >= manner.patience * len(messages):
                manner.leave_if("sending")
        async with manner.waiting():
            while "finish" not in (reply := msgspec.msgpack.decode(await line.recv())):
                if "status" in reply:
                    raise Refused(reply["status"], reply["error"])
                manner.leave_if("reading")
                await manner.pause(len(chunks))
                chunks += [] if "append" in reply else [reply]
        await line.close()
    finally:
        line.transport.abort()
    return joined(chunks)


WAYS = {
    "generate": _generate,
    "chat": _chat,
    "speech": _speech,
    "socket": _over_socket,
    "live": _over_socket,
}
