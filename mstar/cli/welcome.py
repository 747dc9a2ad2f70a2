"""The last thing that start-up prints: where the server is, and a request to paste."""

import json
from typing import Any

from mstar.graph import Model, Policy
from mstar.integrations.kserve.signature import gives_only_arrays
from mstar.integrations.triton.repository import model_name

_QUESTION = "What is the capital of France?"
_OPENING = "The capital of France is"
_RECORDING = "speech.wav"
_TASK, _CAMERA = "Pick up the cup", "camera.png"
_ENCODED = "@RECORDING@"


def welcome(
    family: type[Model], name: str, frontend: str, host: str, port: int, keyed: bool
) -> str:
    host = {"0.0.0.0": "localhost", "::": "localhost"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    curl = 'curl -H "Authorization: Bearer $MSTAR_API_KEY"' if keyed else "curl"
    transcribes = "transcription" in family.tasks
    listens = transcribes or bool(family.client_streams and "audio" in family.input_modalities)
    completes = family.tasks[:1] == ("completions",)
    only_looks = "text" not in family.input_modalities and "image" in family.input_modalities
    if only_looks:
        # Its reply may run to megabytes.
        curl += " -o reply.json"
    if frontend == "dynamo" and gives_only_arrays(family):
        url = url.removeprefix("http://")
        command = (
            "python -c 'from tritonclient.grpc import InferenceServerClient as Client\n"
            f'print(Client("{url}").get_model_metadata("{name}"))\''
        )
    elif frontend == "triton":
        asking = {"text_input": _QUESTION, "apply_chat_template": True, "max_tokens": 64}
        if completes:
            asking = {"text_input": _OPENING, "max_tokens": 32}
        if family.output_modalities[0] != "text":
            asking = {"text_input": "Hello there.", "return_base64": True}
        if issubclass(family, Policy):
            asking = {"text_input": _TASK, "image": _ENCODED}
        if only_looks:
            asking = {"image": _ENCODED, "return_base64": True}
        route = f"{url}/v2/models/{model_name(name)}/generate"
        file = _RECORDING if listens else _CAMERA
        command = _post(curl, route, {"audio": _ENCODED} if listens else asking, file)
    elif only_looks:
        command = f"{curl} {url}/generate -F files=@{_CAMERA}"
    elif issubclass(family, Policy):
        command = f"{curl} {url}/generate -F text='{_TASK}' -F files=@{_CAMERA}"
    elif transcribes and frontend == "standalone":
        command = f"{curl} {url}/v1/audio/transcriptions -F file=@{_RECORDING}"
    elif "speech" in family.tasks:
        spoken = {"model": name, "input": "Hello there.", "response_format": "wav"}
        command = _post(curl, f"{url}/v1/audio/speech", spoken) + " -o hello.wav"
    elif "chat" in family.tasks and not completes:
        audio = [{"type": "input_audio", "input_audio": {"data": _ENCODED, "format": "wav"}}]
        messages = [{"role": "user", "content": audio if listens else _QUESTION}]
        body = {"model": name, "messages": messages, "max_tokens": 64}
        command = _post(curl, f"{url}/v1/chat/completions", body)
    elif completes:
        body = {"model": name, "prompt": _OPENING, "max_tokens": 32}
        command = _post(curl, f"{url}/v1/completions", body)
    else:
        modality = family.output_modalities[0]
        command = f"{curl} {url}/generate -F text=Hello -F output_modalities={modality}"
    browse = f"\nIts playground is at {url}/playground/\n" if frontend == "standalone" else " "
    return f"\n{name} is ready at {url} ({frontend}).{browse}Try:\n\n{command}\n"


def _post(curl: str, url: str, body: dict[str, Any], file: str = _RECORDING) -> str:
    start, text = f"{curl} {url} -H 'Content-Type: application/json'", json.dumps(body)
    if _ENCODED not in text:
        return f"{start} \\\n  -d '{text}'"
    # An encoded recording is too long for an argument, so it goes through standard input.
    return f"{start} -d @- <<END\n{text.replace(_ENCODED, f'$(base64 -w0 {file})')}\nEND"
