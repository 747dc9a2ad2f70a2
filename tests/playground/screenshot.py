"""Renews the README's screenshot: python -m tests.playground.screenshot"""

import asyncio
import io

from PIL import Image, ImageDraw

from tests.conftest import ROOT
from tests.playground.browser import attach, chromium, last_reply, open_panel, playground, send
from tests.support.samples import encoded
from tests.support.servers import serving


def landscape():
    image = Image.new("RGB", (1280, 900), "#a9dcf7")
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 660, 1280, 900), "#6cbf59")
    pen.circle((1090, 170), 105, "#ffd83d")
    pen.rectangle((230, 410, 670, 750), "#fbf3df")
    pen.polygon([(180, 410), (450, 180), (720, 410)], "#cf4436")
    pen.rectangle((400, 560, 500, 750), "#7b4b2a")
    for left in (270, 540):
        pen.rectangle((left, 480, left + 90, 570), "#5aa5dd", "#7b4b2a", 8)
    pen.rectangle((915, 540, 965, 760), "#7b4b2a")
    for centre in ((870, 510), (1010, 510), (940, 420), (940, 510)):
        pen.circle(centre, 90, "#2f8a3c")
    return image.reduce(2)


async def take(url):
    file = {"name": "drawing.png", "mimeType": "image/png", "buffer": encoded(landscape())}
    size = {"width": 1080, "height": 640}
    async with chromium() as browser, playground(browser, url, viewport=size) as page:
        panel = await open_panel(page, "Chat")
        await attach(panel, file)
        await send(panel, "Describe this picture in one sentence.")
        await last_reply(panel)
        return Image.open(io.BytesIO(await page.screenshot()))


if __name__ == "__main__":
    with serving("smolvlm", "--config", ROOT / "configs" / "smolvlm_split.yaml") as server:
        shot = asyncio.run(take(server.url))
    shot = shot.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    shot.save(ROOT / "docs" / "playground.png", optimize=True)
