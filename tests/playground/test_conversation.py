"""What is on the screen is what the model gets, through stops, refusals and restarts."""

import asyncio
import contextlib
import re
import threading

import pytest
from playwright.async_api import expect

from mstar.launch import bind, listen
from mstar.server.run import Server
from tests.playground.browser import (
    PICTURE,
    attach,
    last_reply,
    open_panel,
    playground,
    playground_of,
    send,
)
from tests.support.engines import engine_for, wait_until_idle
from tests.support.samples import circle

pytestmark = pytest.mark.slow
SEEN = "{}x{} picture".format(*circle().size)


@pytest.fixture(scope="module")
async def llama():
    async with engine_for("llama", "tiny", max_seq_len=256) as engine:
        yield engine


@pytest.fixture
def gate(studio, monkeypatch):
    """Requests reach the model, and then wait until `gate.open` is set."""
    prepare = studio.model.prepare

    def held(request, options):
        held.requests.append(request)
        held.reached.release()
        held.open.wait(60)
        return prepare(request, options)

    held.requests, held.reached, held.open = [], threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(studio.model, "prepare", held)
    yield held
    held.open.set()


async def reached(gate):
    assert await asyncio.to_thread(gate.reached.acquire, timeout=60)


async def sent_messages(panel, action):
    async with panel.page.expect_request("**/chat/completions") as request:
        await action
    return (await request.value).post_data_json["messages"]


def attached(panel):
    return panel.get_by_role("list", name="Attached files").locator("span")


async def offer(page, event, files=(), **texts):
    """Drops or pastes outside the panel. `files` are pairs of a name and a type."""
    return await page.evaluate(
        """([kind, files, texts]) => {
            const data = new DataTransfer(), how = { bubbles: true, cancelable: true };
            for (const [name, type] of files) data.items.add(new File(["x"], name, { type }));
            for (const [type, text] of Object.entries(texts)) data.setData(`text/${type}`, text);
            const event = kind === "drop"
                ? new DragEvent(kind, { dataTransfer: data, ...how })
                : new ClipboardEvent(kind, { clipboardData: data, ...how });
            return document.querySelector("aside").dispatchEvent(event) ? "left" : "taken";
        }""",
        [event, [list(file) for file in files], texts],
    )


@contextlib.asynccontextmanager
async def server_at(port, engine, name, key=""):
    server = Server(engine, name, api_key=key)
    with bind("127.0.0.1", port) as listener:
        listen(listener, 16)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await serving


async def test_pressing_a_button_twice_acts_once(browser, studio, gate):
    async with playground_of(browser, studio) as page:
        panel = await open_panel(page, "Chat")
        await panel.get_by_label("Message", exact=True).fill("Hello")
        button = panel.get_by_role("button", name="Send")
        await button.dblclick()
        await reached(gate)
        # Too late for the browser to count it as part of the double click.
        await button.click(force=True)
        gate.open.set()
        reply = await last_reply(panel)
        await expect(reply.locator(".text")).to_have_text("Hello")
        await expect(reply).not_to_contain_text("Stopped")
        assert len(gate.requests) == 1

        await attach(panel, [PICTURE, PICTURE])
        await panel.get_by_role("button", name="Remove").first.dblclick()
        await expect(attached(panel)).to_have_count(1)
        await panel.get_by_role("button", name="Record").dblclick()
        await expect(panel.get_by_role("button", name="Stop recording")).to_be_visible()
        await expect(panel.get_by_role("alert")).to_have_count(0)


async def test_a_stop_before_the_first_word_gives_the_message_back(browser, studio, gate):
    async with playground_of(browser, studio) as page:
        panel = await open_panel(page, "Chat")
        await attach(panel, PICTURE)
        await send(panel, "Look")
        await reached(gate)
        await panel.get_by_label("Message", exact=True).fill("closely")
        await panel.get_by_role("button", name="Stop").click()
        await expect(panel.get_by_role("article")).to_have_count(0)
        await expect(panel.get_by_role("status")).to_contain_text("Your message is back")
        await expect(attached(panel)).to_have_text(["circle.png"])
        gate.open.set()
        await panel.get_by_role("button", name="Send").click()
        assert await (await last_reply(panel)).locator(".text").text_content() == (
            f"{SEEN}, Look\nclosely"
        )


async def test_escape_stops_wherever_the_focus_is(browser, studio, gate):
    async with playground_of(browser, studio) as page:
        for elsewhere in (page.get_by_role("heading", name="Placement"), page.get_by_text("Speak")):
            panel = await open_panel(page, "Draw")
            await send(panel, "A boat")
            await reached(gate)
            await elsewhere.first.click()
            await page.keyboard.press("Escape")
            await open_panel(page, "Draw")
            await expect(panel.get_by_role("article").last).to_contain_text("Stopped")
            await expect(panel.get_by_label("Description")).to_have_value("A boat")
        gate.open.set()
        await wait_until_idle(studio, 30)

        panel = await open_panel(page, "Speak", max_output_tokens=100)
        await send(panel, "Five seconds of sound")
        hush = (await last_reply(panel)).get_by_role("button", name="Stop sound")
        await page.keyboard.press("Escape")
        await expect(hush).to_have_count(0, timeout=2000)


async def test_a_message_with_an_empty_reply_stays_in_the_conversation(browser, studio, gate):
    gate.open.set()
    empty = 'data: {"choices": [{"delta": {"content": ""}, "finish_reason": "stop"}]}\n\n'
    async with playground_of(browser, studio) as page:
        await page.route("**/chat/completions", lambda route: route.fulfill(body=empty), times=1)
        panel = await open_panel(page, "Chat")
        await attach(panel, PICTURE)
        await send(panel, "Look")
        await expect(panel).to_contain_text("The reply is empty")
        await send(panel, "Well?")
        await expect(await last_reply(panel)).to_contain_text(SEEN)
        assert [turn.role for turn in gate.requests[0].messages] == ["user", "assistant", "user"]


async def test_the_page_follows_restarts_with_another_key_or_model(browser, studio, llama):
    async with contextlib.AsyncExitStack() as stack:
        async with server_at(0, studio, "first") as port:
            page = await stack.enter_async_context(playground(browser, f"http://127.0.0.1:{port}"))
            # Until the clock runs, only sending can find a change.
            await page.clock.install()
            await page.reload()
            panel = await open_panel(page, "Chat")
            await page.clock.pause_at(await page.evaluate("Date.now() / 1000 + 60"))
            await send(panel, "One")
            await last_reply(panel)

        async with server_at(port, studio, "first", key="new"):
            await send(panel, "Two")
            await expect(page.get_by_label("API key")).to_be_focused()
            await page.keyboard.type("new\n")
            await expect(panel.get_by_label("Message", exact=True)).to_have_value("Two")
            await expect(panel).not_to_contain_text("401")
            assert len(await sent_messages(panel, page.keyboard.press("Enter"))) == 3
            await last_reply(panel, 2)

        async with server_at(port, llama, "second"):
            await send(panel, "Three")
            await expect(page).to_have_title("second · mstar playground")
            await expect(page.get_by_role("tab")).to_have_text(["Chat", "Complete"])
            await expect(page.locator("#placement")).to_contain_text("LLM")
            await expect(panel.get_by_role("status")).to_contain_text("now serves second")
            await expect(panel.get_by_text("Not in the conversation")).to_have_count(4)
            await open_panel(page, "Chat", max_output_tokens=1)
            messages = await sent_messages(panel, page.keyboard.press("Enter"))
            assert messages == [{"role": "user", "content": [{"type": "text", "text": "Three"}]}]
            await last_reply(panel, 3)

        await page.clock.run_for(5000)
        await expect(page.get_by_role("alert")).to_contain_text("connection to the server")
        async with server_at(port, studio, "third"):
            await page.clock.run_for(5000)
            await expect(page.get_by_role("heading", level=1)).to_have_text("mstar third")
            await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_full_context_says_so_and_offers_a_way_on(browser, llama):
    async with playground_of(browser, llama) as page:
        panel = await open_panel(page, "Chat", max_output_tokens=2)
        for text in ("x y " * 200, "x y " * 20_000):
            await send(panel, text)
            await expect(panel.get_by_label("Message", exact=True)).to_have_value(text)
            await expect(panel.get_by_role("alert").last).to_contain_text("Send less at once")
        await panel.get_by_role("button", name="Clear").click()

        for count, letter in enumerate("abc", 1):
            await send(panel, letter * (10 if letter == "b" else 130))
            reply = await last_reply(panel, count)
        await expect(reply.get_by_role("alert")).to_contain_text(
            "the conversation is too long for the model. Clear starts a new one."
        )
        retry = reply.get_by_role("button", name="Send without the oldest messages")
        messages = await sent_messages(panel, retry.click())
        assert [turn["content"][0]["text"][0] for turn in messages[::2]] == ["b", "c"]
        await expect(await last_reply(panel, 4)).to_contain_text("2 tokens")
        await expect(panel.locator(".asked:not(.excluded) .text")).to_have_text(
            ["b" * 10, "c" * 130]
        )


@pytest.mark.parametrize("title", ["Chat", "Draw", "Run"])
async def test_a_refused_file_is_named_and_alone_taken_off(browser, studio, title):
    # A screenshot's name on macOS has such a space, which the server would escape.
    name = 'Bob\'s "shot" at 9\u202fAM.png'
    async with playground_of(browser, studio) as page:
        panel = await open_panel(page, title)
        await attach(panel, [PICTURE | {"name": name}, PICTURE | {"name": name, "buffer": b"no"}])
        await send(panel, "Look")
        alert = await (await last_reply(panel)).get_by_role("alert").text_content()
        assert alert.startswith(f"image “{name}” is not one of")
        assert alert.endswith(f"“{name}” is no longer attached.")
        await expect(attached(panel)).to_have_count(1)
        await page.keyboard.press("Enter")
        await expect((await last_reply(panel, 2)).get_by_role("alert")).to_have_count(0)


async def test_files_that_cannot_go_are_named(browser, studio, tmp_path):
    async with playground_of(browser, studio, max_body_mb=0.1) as page:
        panel = await open_panel(page, "Chat")
        await attach(panel, [PICTURE, PICTURE | {"name": "large.png", "buffer": bytes(2**21)}])
        await send(panel, "Look")
        alert = panel.get_by_role("alert").last
        await expect(alert).to_have_text(re.compile(r"limit.*“large.png” is no longer attached"))
        await expect(attached(panel)).to_have_text(["circle.png"])

        await open_panel(page, "Draw")
        (gone := tmp_path / "gone.png").write_bytes(PICTURE["buffer"])
        await attach(panel, gone)
        gone.unlink()
        await send(panel, "Darker")
        await expect(alert).to_contain_text("“gone.png” cannot be read")
        assert (
            await offer(page, "drop", [("a.mp3", "audio/mpeg"), ("b.png", "image/png")]) == "taken"
        )
        await expect(alert).to_have_text("“a.mp3” is not attached: this does not take a recording.")
        cells = {"plain": "1\t2", "html": "<table></table>"}
        assert await offer(page, "paste", [("image.png", "image/png")], **cells) == "left"
        await expect(attached(panel)).to_have_text(["b.png"])

        await open_panel(page, "Transcribe")
        await offer(page, "drop", [("a.webm", "video/webm"), ("b.wav", "audio/wav")])
        await expect(alert).to_have_text("“b.wav” is not attached: this takes one file at a time.")
        await expect(attached(panel)).to_have_text(["a.webm"])


async def test_a_browsers_recording_goes_as_sound_and_its_film_as_video(browser, studio):
    record = """async (video) => {
        const stream = await navigator.mediaDevices.getUserMedia({ audio: true, video });
        const recorder = new MediaRecorder(stream);
        const made = new Promise((resolve) => (recorder.ondataavailable = resolve));
        recorder.onstart = () => setTimeout(() => recorder.stop(), 500);
        recorder.start();
        return [...new Uint8Array(await (await made).data.arrayBuffer())];
    }"""
    async with playground_of(browser, studio) as page:
        panel = await open_panel(page, "Chat")
        for video in (False, True):
            data = bytes(await page.evaluate(record, video))
            await attach(panel, {"name": "a.webm", "mimeType": "video/webm", "buffer": data})
        await send(panel, "Both")
        said = re.compile(r"^\d+ samples, \d+ bytes of video, Both$")
        await expect((await last_reply(panel)).locator(".text")).to_have_text(said)


async def test_spaces_and_line_breaks_stay_as_written(browser, studio, llama, gate):
    gate.open.set()
    code = "    if x:\n        "
    async with playground_of(browser, llama) as page:
        panel = await open_panel(page, "Complete")
        pieces = "".join(f'data: {{"choices": [{{"text": "{t}"}}]}}\n\n' for t in ("  ", " pass"))
        await page.route("**/v1/completions", lambda route: route.fulfill(body=pieces))
        async with page.expect_request("**/v1/completions") as request:
            await send(panel, code)
        assert (await request.value).post_data_json["prompt"] == code
        await expect(panel.locator(".text")).to_have_count(2)
        await expect(panel.get_by_role("log")).to_have_attribute("aria-busy", "false")
        assert await panel.locator(".text").all_inner_texts() == [code, "   pass"]

    async with playground_of(browser, studio) as page:
        for title in ("Chat", "Run", "Draw"):
            panel = await open_panel(page, title)
            if title == "Draw":
                await attach(panel, PICTURE)
            await send(panel, code)
            await last_reply(panel)
            assert gate.requests[-1].text == code
        await open_panel(page, "Chat")
        assert await panel.locator(".text").all_inner_texts() == [code, code]
