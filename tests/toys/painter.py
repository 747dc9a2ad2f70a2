"""Paints a picture in the colour that the text names, or tints the picture that it is given."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import ImageColor

from mstar.graph import Model, Node, Options, Prompt
from mstar.media import decode_image


class Brush(torch.nn.Module):
    def paint(self, batch):
        return [
            (canvas.float() * colour / 255).round().byte()
            for canvas, colour in zip(batch["canvas"], batch["colour"], strict=True)
        ]


class PainterOptions(Options, kw_only=True):
    width: int = 8
    height: int = 8


@dataclass(kw_only=True)
class Commission(Prompt):
    canvas: np.ndarray
    colour: np.ndarray


class Painter(Model):
    input_modalities = ("text", "image")
    output_modalities = ("image", "action")
    options_type = PainterOptions

    @classmethod
    def write_configs(cls, checkpoint, tiny):
        pass

    def declare(self):
        self.brush = Node("brush", lambda _: Brush())
        self.paint = self.brush.walk("paint")

    def prepare(self, request, options):
        named = [word for word in request.text.split() if word in ImageColor.colormap]
        canvas = np.full((options.height, options.width, 3), 255, np.uint8)
        if request.media:
            canvas = np.array(decode_image(request.media[0]))
        return Commission(canvas=canvas, colour=np.array(ImageColor.getrgb(named[0])))

    async def run(self, request, commission):
        picture = self.paint(canvas=commission.canvas, colour=commission.colour)
        for modality in request.output_modalities:
            request.output(modality, picture)
