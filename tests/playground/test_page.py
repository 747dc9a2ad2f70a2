import asyncio
import re

import numpy as np
import pytest
import soundfile
from PIL import Image
from playwright.async_api import expect

from tests.playground.browser import (
    PICTURE,
    attach,
    chromium,
    last_reply,
    open_panel,
    playground_of,
    saved,
    send,
)
from tests.support.checkpoints import WHISPER
from tests.support.engines import engine_for, pretend_adapters, reply_to, wait_until_idle
from tests.support.samples import circle, recording, tone
from tests.toys import studio as toy

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b> &amp; <script>alert(1)</script>"


async def test_chat_streams_stops_and_shows_where_each_node_ran(browser):
    async with (
        engine_for("smolvlm", "tiny", ["vit_encoder", "LLM"]) as engine,
        playground_of(browser, engine) as page,
    ):
        await expect(page.get_by_role("tab")).to_have_text(["Chat", "Complete"])
        await expect(page.locator(".rank")).to_have_text(
            [
                re.compile("Rank 0 CPU.*vit_encoder prefill$"),
                re.compile("Rank 1.*LLM prefill, decode"),
            ]
        )
        await expect(page.get_by_text("Random weights")).to_be_visible()
        panel = await open_panel(page, "Chat", max_output_tokens=6)
        await expect(panel.get_by_role("button", name="Record")).to_have_count(0)
        await panel.get_by_label("ignore_eos").select_option("true")
        await attach(panel, PICTURE)
        await send(panel, "What is it?")
        await expect(await last_reply(panel)).to_contain_text("6 tokensCut at the length limit")
        lanes = page.locator("#timeline li")
        await expect(lanes).to_contain_text(
            [
                "Preparing",
                "vit_encoder · prefillrank 0",
                "LLM · prefillrank 1",
                "decoderank 1 · 5 steps",
            ]
        )

        await panel.get_by_label("max_output_tokens").fill("")
        async with page.expect_request("**/chat/completions") as request:
            await send(panel, "Go on")
        roles = [turn["role"] for turn in (await request.value).post_data_json["messages"]]
        assert roles == ["user", "assistant", "user"]
        await expect(panel.locator(".reply .text")).to_have_count(2)
        await page.keyboard.press("Escape")
        await expect(await last_reply(panel, 2)).to_contain_text("Stopped")
        await expect(page.locator("#timeline")).to_contain_text("Ended by abort")
        await wait_until_idle(engine)
        await panel.get_by_role("button", name="Timeline").first.click()
        await expect(page.locator("#timeline")).to_contain_text("What is it?")

        panel = await open_panel(page, "Complete", max_output_tokens=8)
        await send(panel, "Once")
        shown = await (await last_reply(panel)).locator(".text").text_content()
        assert shown == (await reply_to(engine, raw="Once", max_output_tokens=8)).text


async def test_the_microphone_and_a_file_are_transcribed(clips):
    path, transcript = min(clips, key=lambda clip: clip[0].stat().st_size)
    async with (
        chromium(microphone=path) as browser,
        engine_for("whisper", WHISPER) as engine,
        playground_of(browser, engine) as page,
    ):
        await expect(page.get_by_role("tab")).to_have_text(["Transcribe"])
        panel = await open_panel(page, "Transcribe", language="en")
        await panel.get_by_role("button", name="Record").click()
        await expect(panel.get_by_role("button", name="Stop recording")).to_be_visible()
        await asyncio.sleep(soundfile.info(path).duration + 1)
        for count in (1, 2):
            await panel.get_by_role("button", name="Transcribe").click()
            heard = await (await last_reply(panel, count)).locator(".text").text_content()
            said = set(transcript.lower().split())
            assert len(said & set(re.findall(r"\w+", heard.lower()))) > len(said) / 2, heard
            await attach(panel, path)
        await expect(page.locator("#timeline")).to_contain_text("audio_encoder · prefill")


async def test_speech_is_played_and_kept_in_the_chosen_voice(browser, studio):
    async with playground_of(browser, studio) as page:
        panel = await open_panel(page, "Speak", max_output_tokens=40)
        await expect(panel.get_by_label("Voice").locator("option")).to_have_text(["low", "high"])
        await panel.get_by_label("Voice").select_option("high")
        await page.evaluate("""() => {
            const start = AudioBufferSourceNode.prototype.start;
            window.played = 0;
            AudioBufferSourceNode.prototype.start = function (when) {
                this.addEventListener("ended", () => (window.played += this.buffer.duration));
                start.call(this, when);
            };
        }""")
        await send(panel, "Hello there.")
        reply = await last_reply(panel)
        seconds = 40 * toy.FRAME / toy.SAMPLE_RATE
        await expect(reply.locator("audio")).to_have_js_property("duration", seconds)
        await expect(reply.get_by_role("button", name="Stop sound")).to_have_count(0)
        assert await page.evaluate("window.played") == pytest.approx(seconds)
        samples, _ = soundfile.read(await saved(reply))
        assert np.median(samples) == pytest.approx(toy.LEVELS["high"], abs=0.01)


async def test_pictures_are_drawn_and_edited_and_arrays_are_shown(browser, studio):
    async with playground_of(browser, studio) as page:
        panel = await open_panel(page, "Draw", width=24, height=16)
        await send(panel, "A boat")
        picture = (await last_reply(panel)).get_by_role("img")
        await expect(picture).to_have_js_property("naturalWidth", 24)
        await attach(panel, PICTURE)
        await send(panel, "Darker")
        assert Image.open(await saved(await last_reply(panel, 2))).size == circle().size

        panel = await open_panel(page, "Run", robot_state=[[1, -2.5]], max_output_tokens=1)
        await send(panel, "Pick it up")
        reply = await last_reply(panel)
        await expect(reply).to_contain_text("action: float32 [1, 2], from -5 to 2")
        assert np.frombuffer((await saved(reply)).read(), np.float32).tolist() == [2, -5]


async def test_markup_stays_text_and_errors_are_plain(browser, studio):
    async with playground_of(browser, studio) as page:
        panel = await open_panel(page, "Chat", seed="many")
        await send(panel, MARKUP)
        await expect(panel.get_by_role("alert")).to_have_text("The option seed must be a number.")
        await panel.get_by_label("seed").fill("")
        await attach(panel, {"name": "<i>a.png", "mimeType": "image/png", "buffer": b"<i>"})
        await send(panel, MARKUP)
        reply = await last_reply(panel)
        await expect(reply.get_by_role("alert")).to_have_text(
            re.compile(r"image “<i>a.png”.* \(400\)")
        )
        await expect(panel.get_by_label("Message", exact=True)).to_have_value(MARKUP)

        sound = recording(tone(0.5), 16_000)
        await attach(panel, {"name": "tone.wav", "mimeType": "audio/wav", "buffer": sound})
        await panel.get_by_role("button", name="Send").click()
        reply = await last_reply(panel, 2)
        await expect(reply.locator(".text")).to_have_text(f"4000 samples, {MARKUP}")
        await expect(reply.locator("audio")).to_have_count(1)
        await expect(panel.locator(".asked .text")).to_have_text([MARKUP, MARKUP])
        await expect(page.locator(".subject")).to_have_text(MARKUP)
        await expect(panel.locator("b, i, script, img")).to_have_count(0)
        await expect(page).to_have_title("test · mstar playground")

        await page.context.set_offline(True)
        await send(panel, "Anyone?")
        await expect(panel.get_by_role("alert").last).to_contain_text("connection to the server")
        await panel.get_by_role("button", name="Clear").click()
        await expect(panel.get_by_role("article")).to_have_count(0)


async def test_a_key_and_a_keyboard_are_enough_on_a_narrow_screen(browser, studio):
    narrow = {"viewport": {"width": 320, "height": 640}}
    async with playground_of(browser, studio, api_key="clé", **narrow) as page:
        await expect(page.get_by_label("API key")).to_be_focused()
        await page.keyboard.type("wrong\n")
        await expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
        await page.keyboard.type("clé\n")
        await expect(page.get_by_label("Message", exact=True)).to_be_focused()
        await page.keyboard.insert_text("long" * 40)
        await page.keyboard.press("Enter")
        await expect(await last_reply(page.get_by_role("tabpanel"))).to_contain_text("long" * 40)
        assert await page.evaluate("document.documentElement.scrollWidth") == 320

        await page.reload()
        await page.get_by_role("tab", name="Chat").press("ArrowRight")
        await expect(page.get_by_role("tab", selected=True)).to_have_text("Transcribe")
        await expect(page.get_by_role("tabpanel")).to_have_accessible_name("Transcribe")


async def test_every_panel_asks_the_chosen_adapter(browser, studio, monkeypatch):
    async with playground_of(browser, studio) as page:
        picker = page.get_by_label("Model or adapter")
        await open_panel(page, "Chat")
        await expect(picker).to_be_hidden()
        used = pretend_adapters(studio, monkeypatch, "a", "b")
        await page.evaluate("window.dispatchEvent(new Event('focus'))")
        for title, name in (("Chat", "a"), ("Speak", "b"), ("Draw", "a"), ("Run", "test")):
            await picker.select_option(name)
            await send(panel := await open_panel(page, title), "Hello")
            await last_reply(panel)
        assert used == ["a", "b", "a", None]

        await picker.select_option("b")
        pretend_adapters(studio, monkeypatch, "a")
        await send(panel, "Again")
        await expect(panel).to_contain_text("unknown model 'b'")
