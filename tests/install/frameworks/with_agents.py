import loopback  # noqa: F401, I001

import asyncio
import json

from agents import Agent, Runner, function_tool, set_default_openai_api
from pydantic import BaseModel


class Forecast(BaseModel):
    city: str
    degrees: int


@function_tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"7 degrees in {city}"


async def converse(mode):
    set_default_openai_api(mode)
    agent = Agent(name="Forecaster", instructions="Be brief.", tools=[weather])
    first = await Runner.run(agent, "What is the weather in Oslo?")
    streamed = Runner.run_streamed(agent, "Think: what is the weather in Oslo?")
    async for _ in streamed.stream_events():
        pass
    history = [*streamed.to_input_list(), {"role": "user", "content": "And now?"}]
    typed = await Runner.run(agent.clone(output_type=Forecast), "And as JSON?")
    return {
        "answer": first.final_output,
        "streamed": streamed.final_output,
        "thoughts": min(1, sum(item.type == "reasoning_item" for item in streamed.new_items)),
        "next_turn": (await Runner.run(agent, history)).final_output,
        "typed": typed.final_output.model_dump(),
    }


async def main():
    print(json.dumps({mode: await converse(mode) for mode in ("responses", "chat_completions")}))


asyncio.run(main())
