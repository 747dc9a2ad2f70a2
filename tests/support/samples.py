"""Small pictures and sounds."""

import base64
import io
import re

import numpy as np
import soundfile
from PIL import Image, ImageDraw


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def circle(colour="red", size=(320, 240)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return image


def tone(seconds=1.0, rate=16_000, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def recording(samples, rate=16_000, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def picture_question(data, question, **extra):
    picture = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{b64(data)}", **extra},
    }
    return [{"role": "user", "content": [picture, {"type": "text", "text": question}]}]


def words(text):
    return re.findall("[a-z]+", text.lower())
