"""Speak a text through Dynamo, and write the sound to a WAV file as it comes."""

import argparse

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text")
parser.add_argument("output")
parser.add_argument("--voice", default="alloy")
parser.add_argument("--url", default="http://localhost:8000")
arguments = parser.parse_args()

client = OpenAI(base_url=f"{arguments.url}/v1", api_key="unused")
with client.audio.speech.with_streaming_response.create(
    model=client.models.list().data[0].id,
    input=arguments.text,
    voice=arguments.voice,
    response_format="wav",
) as reply:
    reply.stream_to_file(arguments.output)
