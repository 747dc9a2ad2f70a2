"""Headless Chromium on the playground of a server in the test's own loop."""

import contextlib
import io
import os
import shutil
import sys
from pathlib import Path

from playwright.async_api import async_playwright, expect

from tests.support.http import client_of
from tests.support.samples import circle, encoded

expect.set_options(timeout=60_000)
PICTURE = {"name": "circle.png", "mimeType": "image/png", "buffer": encoded(circle())}


@contextlib.asynccontextmanager
async def chromium(microphone=None):
    """`microphone` is a WAV file, which each recording hears once."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    found = (shutil.which(name, path=path) for name in ("chromium", "chromium-headless-shell"))
    program = next(filter(None, found), None)
    assert program, "Chromium is not installed; run 'make setup'"
    flags = [
        "--disable-gpu",
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
    ]
    if microphone:
        flags.append(f"--use-file-for-fake-audio-capture={microphone}%noloop")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=flags)
        yield browser
        await browser.close()


@contextlib.asynccontextmanager
async def playground(browser, url, **settings):
    """Fails if the page's scripts raise, break its policy or ask another server for anything."""
    page, faults, asked = await browser.new_page(**settings), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("console", lambda note: "Content Security" in note.text and faults.append(note.text))
    page.on("request", lambda request: asked.append(request.url.removeprefix("blob:")))
    try:
        await page.goto(url)
        yield page
    finally:
        await page.context.close()
    assert faults == []
    assert [address for address in asked if not address.startswith(url)] == []


@contextlib.asynccontextmanager
async def playground_of(browser, engine, api_key="", max_body_mb=128, **settings):
    async with (
        client_of(engine, api_key=api_key, max_body_mb=max_body_mb) as client,
        playground(browser, str(client.base_url), **settings) as page,
    ):
        yield page


async def open_panel(page, title, **options):
    await page.get_by_role("tab", name=title).click()
    panel = page.get_by_role("tabpanel")
    if options:
        await panel.get_by_text("Options", exact=True).click()
    for name, value in options.items():
        await panel.get_by_label(name, exact=True).fill(str(value))
    return panel


async def attach(panel, file):
    async with panel.page.expect_file_chooser() as chooser:
        await panel.get_by_role("button", name="Attach").click()
    await (await chooser.value).set_files(file)


async def send(panel, text):
    await panel.locator("textarea").fill(text)
    await panel.locator("textarea").press("Enter")


async def last_reply(panel, count=1):
    await expect(panel.get_by_role("button", name="Timeline")).to_have_count(count)
    return panel.get_by_role("article", name="Model").last


async def saved(reply):
    async with reply.page.expect_download() as download:
        await reply.get_by_role("link", name="Save").click()
    return io.BytesIO((await (await download.value).path()).read_bytes())
