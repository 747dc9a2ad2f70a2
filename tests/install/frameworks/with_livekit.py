import loopback  # noqa: F401, I001

import asyncio
import json
import os
import wave

from livekit import rtc
from livekit.agents import llm, stt, utils
from livekit.plugins import openai

with wave.open("speech.wav") as file:
    RATE, COUNT = file.getframerate(), file.getnframes()
    SPEECH = rtc.AudioFrame(file.readframes(COUNT), RATE, 1, COUNT)


@llm.function_tool
async def weather(city: str) -> str:
    """The weather in a city."""
    return f"7 degrees in {city}"


async def hear(**settings):
    event = await openai.STT(base_url=os.environ["STT_URL"], **settings).recognize(SPEECH)
    return event.alternatives[0].text


async def hear_live():
    settings = {"use_realtime": True, "noise_reduction_type": "near_field"}
    recogniser = openai.STT(base_url=os.environ["STT_URL"], **settings)
    async with recogniser, recogniser.stream() as stream:
        stream.push_frame(SPEECH)
        stream.push_frame(rtc.AudioFrame.create(RATE, 1, 2 * RATE))
        async for event in stream:
            if event.type == stt.SpeechEventType.FINAL_TRANSCRIPT:
                return event.alternatives[0].text
    return None


async def answer(tools):
    context = llm.ChatContext()
    context.add_message(role="system", content="Be brief.")
    context.add_message(role="user", content="Hi")
    model = openai.LLM(base_url=os.environ["LLM_URL"])
    async with model.chat(chat_ctx=context, tools=tools) as stream:
        return [chunk.delta async for chunk in stream if chunk.delta]


async def speak(**settings):
    speaker = openai.TTS(base_url=os.environ["TTS_URL"], **settings)
    return (await speaker.synthesize("Hello.").collect()).duration


async def main():
    [call] = [call for delta in await answer([weather]) for call in delta.tool_calls]
    hints = {"model": "gpt-transcribe", "keywords": ["Oslo"], "language": ["en", "de"]}
    async with utils.http_context.open(), asyncio.timeout(120):
        heard = [await hear(), await hear(**hints), await hear_live()]
    found = {
        "heard": heard,
        "said": "".join(delta.content or "" for delta in await answer([])),
        "called": json.loads(call.arguments),
        "spoken_seconds": [await speak(), await speak(instructions="Speak softly.")],
    }
    print(json.dumps(found))


asyncio.run(main())
