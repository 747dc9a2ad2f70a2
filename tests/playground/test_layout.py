"""Each panel asks for what its model needs, and shows the result whole."""

import pytest
from playwright.async_api import expect

from mstar.registry import find_family
from tests.playground.browser import PICTURE, attach, last_reply, open_panel, playground_of, send
from tests.support.engines import engine_for

pytestmark = pytest.mark.slow
WINDOWS = [(1366, 650), (390, 664), (320, 568), (740, 340)]


async def hint_of(panel):
    return await panel.locator("[data-hint]").get_attribute("data-hint")


async def test_each_panel_lists_its_own_options_with_the_size_first(browser):
    async with engine_for("bagel", "tiny") as engine, playground_of(browser, engine) as page:
        panel = await open_panel(page, "Draw", width=32, height=16, num_timesteps=2)
        names = await panel.locator(".options label > span").all_text_contents()
        assert names[:4] == ["width", "height", "think_mode", "num_timesteps"]
        assert ("seed" in names, "temperature" in names) == (True, False)
        await send(panel, "A boat")
        picture = (await last_reply(panel)).get_by_role("img")
        await expect(picture).to_have_js_property("naturalWidth", 32)

        await open_panel(page, "Chat")
        names = await panel.locator(".options label > span").all_text_contents()
        assert names[:2] == ["max_output_tokens", "temperature"]
        assert ("think_mode" in names, "width" in names) == (True, False)


def test_qwen3_omni_tells_the_thinkers_options_from_the_talkers():
    output_of = find_family("qwen3_omni").options_type.output_of
    names = ("video_fps", "talker_top_k", "read_aloud", "temperature")
    assert [output_of(name) for name in names] == ["text", "audio", "audio", None]


@pytest.mark.parametrize("size", [(1024, 1024), (1024, 256)])
async def test_a_large_picture_fits_the_window(browser, studio, size):
    async with playground_of(browser, studio) as page:
        panel = await open_panel(page, "Draw", width=size[0], height=size[1])
        for count, (width, height) in enumerate(WINDOWS, 1):
            await page.set_viewport_size({"width": width, "height": height})
            await send(panel, "A boat")
            picture = (await last_reply(panel, count)).get_by_role("img")
            await expect(picture).to_have_js_property("naturalWidth", 1024)
            await expect(picture).to_be_in_viewport(ratio=0.99)
            box = await picture.bounding_box()
            assert box["width"] / box["height"] == pytest.approx(size[0] / size[1], rel=0.01)
            assert await page.evaluate("document.documentElement.scrollWidth") == width
        async with page.expect_popup() as opened:
            await picture.click()
        await expect((await opened.value).locator("img")).to_have_js_property("naturalWidth", 1024)


async def test_send_stays_on_a_phones_first_screen(browser, studio):
    async with playground_of(browser, studio, viewport={"width": 390, "height": 664}) as page:
        panel = await open_panel(page, "Chat")
        await attach(panel, PICTURE)
        await expect(panel.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)


async def test_a_policy_asks_for_both_inputs_and_its_heat_map_has_axes(browser):
    settings = {"action_horizon": 50, "action_dim": 7}
    async with (
        engine_for("pi05", "tiny", model_kwargs=settings) as engine,
        playground_of(browser, engine) as page,
    ):
        panel = await open_panel(page, "Run")
        assert "Write the task and attach a picture from each camera" in await hint_of(panel)
        await send(panel, "Pick it up")
        await expect(panel.get_by_role("alert")).to_have_text("Attach a camera's picture first.")
        await attach(panel, PICTURE)
        await send(panel, "")
        await expect(panel.get_by_role("alert")).to_have_text("Write something first.")
        await send(panel, "Pick it up")
        reply = await last_reply(panel)
        await expect(reply.locator(".title")).to_have_text(["Step", "Action dimension"])
        rows, columns = (reply.locator(f".ticks.{axis} span") for axis in ("rows", "columns"))
        await expect(rows).to_have_text(["0", "10", "20", "30", "40"])
        await expect(columns).to_have_text(["0", "2", "4", "6"])
        boxes = [
            await part.bounding_box() for part in (reply.locator("canvas"), rows.last, columns.last)
        ]
        cells, row, column = boxes
        down = (row["y"] + row["height"] / 2 - cells["y"]) / cells["height"]
        across = (column["x"] + column["width"] / 2 - cells["x"]) / cells["width"]
        assert (int(down * 50), int(across * 7)) == (40, 6)
