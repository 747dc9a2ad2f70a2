import loopback  # noqa: F401, I001

import asyncio
import json
import os
import wave

from pipecat.adapters.schemas.function_schema import FunctionSchema
from pipecat.adapters.schemas.tools_schema import ToolsSchema
from pipecat.frames import frames
from pipecat.pipeline.task import PipelineParams
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.stt import OpenAIRealtimeSTTService, OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.tests.utils import SleepFrame, run_test

HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
WEATHER = FunctionSchema("weather", "The weather.", {"city": {"type": "string"}}, ["city"])

with wave.open("speech.wav") as file:
    RATE, SPEECH = file.getframerate(), file.readframes(file.getnframes())


async def through(service, kind, *sent):
    """The frames of this kind that a pipeline with the service gives."""
    down, up = await run_test(
        service,
        frames_to_send=sent,
        pipeline_params=PipelineParams(audio_in_sample_rate=RATE),
        start_timeout=30,
    )
    assert not [frame.error for frame in up if isinstance(frame, frames.ErrorFrame)], up
    return [frame for frame in down if isinstance(frame, kind)]


async def hear(service):
    sound = frames.InputAudioRawFrame(SPEECH, RATE, 1)
    began, ended = frames.VADUserStartedSpeakingFrame(), frames.VADUserStoppedSpeakingFrame()
    sent = SleepFrame(1), began, sound, ended, SleepFrame(15)
    [frame] = await through(service, frames.TranscriptionFrame, *sent)
    return frame.text


async def answer():
    service = OpenAILLMService(base_url=os.environ["LLM_URL"])
    sent = frames.LLMContextFrame(LLMContext(HELLO))
    return "".join(frame.text for frame in await through(service, frames.LLMTextFrame, sent))


async def call():
    service = OpenAILLMService(base_url=os.environ["LLM_URL"])
    service.register_function("weather", report)
    sent = frames.LLMContextFrame(LLMContext(HELLO, ToolsSchema([WEATHER])))
    [frame] = await through(service, frames.FunctionCallsStartedFrame, sent)
    return frame.function_calls[0].arguments


async def report(parameters):
    await parameters.result_callback("7 degrees")


async def speak(**settings):
    settings = OpenAITTSService.Settings(**settings)
    service = OpenAITTSService(base_url=os.environ["TTS_URL"], settings=settings)
    spoken = await through(service, frames.TTSAudioRawFrame, frames.TTSSpeakFrame("Hello."))
    return sum(frame.num_frames / frame.sample_rate for frame in spoken)


async def main():
    url, hints = os.environ["STT_URL"], OpenAISTTService.Settings(keywords=["Oslo"])
    recognisers = [
        OpenAISTTService(base_url=url),
        OpenAISTTService(base_url=url, settings=hints),
        OpenAIRealtimeSTTService(api_key="none", base_url=f"ws{url.removeprefix('http')}/realtime"),
    ]
    found = {
        "heard": await asyncio.gather(*map(hear, recognisers)),
        "said": await answer(),
        "called": await call(),
        "spoken_seconds": [await speak(), await speak(instructions="Speak softly.")],
    }
    print(json.dumps(found))


asyncio.run(main())
