import loopback  # noqa: F401, I001

import json
import os

from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Forecast(BaseModel):
    city: str
    degrees: int


def weather(city: str) -> str:
    """The weather in a city."""
    return f"7 degrees in {city}"


def overflows(model):
    try:
        model.invoke("word " * 1000)
    except ContextOverflowError:
        return True
    return False


def converse(**settings):
    model = ChatOpenAI(base_url=os.environ["LLM_URL"], **settings)
    agent = create_agent(model, tools=[weather], system_prompt="Be brief.")
    found = {
        "agent": agent.invoke({"messages": "Think: how is Oslo?"})["messages"][-1].text,
        "streamed": "".join(chunk.text for chunk in model.stream("Hi")),
        "overflows": overflows(ChatOpenAI(base_url=os.environ["SHORT_LLM_URL"], **settings)),
    }
    for method in ("json_schema", "function_calling"):
        found[method] = model.with_structured_output(Forecast, method=method).invoke("Oslo?")
    return found


found = {"chat": converse(), "responses": converse(use_responses_api=True)}
print(json.dumps(found, default=dict))
