import contextvars
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mstar.errors import Aborted, BadRequest
from mstar.media.allowance import ALLOWANCE, Allowance
from mstar.model.kokoro import espeak
from mstar.model.kokoro.english import spell_out
from mstar.model.kokoro.phonemes import Phonemizer

READINGS = [
    ("en-us", "The quick brown fox jumps!", "ðə kwˈɪk bɹˈWn fˈɑks ʤˈʌmps!"),
    ("en-us", 'Dr. Jones said: "a bird (really)..."', 'dˈɑktəɹ ʤˈOnz sˈɛd: "ɐ bˈɜɹd (ɹˈiəli)…"'),
    ("en-us", "**Button** - bottle, 3.5", "bˈʌtn — bˈɑTᵊl, θɹˈi pYnt fˈIv"),
    ("en-us", "Say [Kokoro](/kˈOkəɹO/), now.", "sˈA kˈOkəɹO, nˈW."),
    ("en-gb", "Go there, here.", "ɡˌQ ðˈɛː, hˈɪə."),
    ("es", "¿Cómo estás?", "kˈomo estˈas?"),
    ("fr", "un bon weekend", "œ̃ bˈɔ̃ wiːkˈɛnd"),
    ("hi", "नमस्ते।", "nəmˈʌsteː."),
    ("it", "Grazie, ciao", "ɡrˈaʦje, ʧˈao"),
    ("pt-br", "Não", "nˈɐ̃ʊ̃"),
]


@pytest.fixture(scope="module")
def phonemize():
    return Phonemizer()


def test_each_language_is_read_whatever_other_threads_ask(phonemize):
    with ThreadPoolExecutor(4) as pool:
        read = list(pool.map(lambda case: phonemize(case[1], case[0]), READINGS * 3))
    assert read == [phonemes for _, _, phonemes in READINGS * 3]


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("$5.50, $1 or £0.01", "5 dollars and 50 cents, 1 dollar or 1 penny"),
        ("€3.5 million, $1,984 or $1984", "3.5 million euros, 1,984 dollars or 1984 dollars"),
        (
            "1905, 1914-1918, 2005 and the 1990s",
            "19 oh 5, 19 14 to 19 18, 2005 and the 19 nineties",
        ),
        ("9:05, 3:00 or 3:00 pm", "9 oh 5, 3 o'clock or 3 pm"),
        ("-5, .5, 1984.5, 555-0100", "minus 5, 0.5, 1984.5, 555-0100"),
        ("Mr. J. Smith vs. me", "Mr J Smith versus me"),
    ],
)
def test_english_figures_and_titles_are_spelled_out(text, spoken):
    assert spell_out(text) == spoken


@pytest.mark.parametrize("text", ["7" * 500, "777777 " * 200])
def test_no_digit_of_a_long_run_is_dropped(phonemize, text):
    assert phonemize(text, "en-us").count("sˈɛvən") == text.count("7")


def test_nothing_of_one_text_reaches_the_next():
    reader = espeak.Espeak()
    first, second = reader.transcribe("en-us", ["No. 5", "yes"])
    assert (first, second) == ("nˈo^ʊ fˈa^ɪv", "jˈɛs")


def test_a_fault_in_espeak_costs_at_most_one_request(monkeypatch):
    phonemize = Phonemizer()
    phonemize.warm_up()
    (killed := phonemize._espeak._process).kill()
    killed.wait()
    assert phonemize("yes", "en-us") == "jˈɛs"

    (stuck := phonemize._espeak._process).send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(espeak, "_SECONDS_PER_CALL", 0.1)
        with pytest.raises(BadRequest, match="failed to read 'no'"):
            phonemize("no", "en-us")
    assert phonemize("yes", "en-us") == "jˈɛs"

    last = phonemize._espeak._process
    del phonemize
    assert [stuck.poll(), last.poll()] == [-signal.SIGKILL] * 2


def test_a_long_text_lets_a_short_one_in_and_stops_when_abandoned():
    phonemize, context, allowance = Phonemizer(), contextvars.Context(), Allowance()
    context.run(ALLOWANCE.set, allowance)
    phonemize.warm_up()
    reader = phonemize._espeak
    reader._process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(2) as pool:
        long = pool.submit(context.run, phonemize, "😀" * 2000, "en-us")
        while not reader._waiting:
            time.sleep(0.01)
        short = pool.submit(phonemize, "yes", "en-us")
        while len(reader._waiting) < 2:
            time.sleep(0.01)
        allowance.abandoned = True
        reader._process.send_signal(signal.SIGCONT)
    assert short.result() == "jˈɛs"
    assert isinstance(long.exception(), Aborted)


@pytest.mark.parametrize("unit", [".", "#", "-", " -", "[", "[a](/", "$1,", "1", "1:", "_"])
def test_no_run_of_marks_is_slow_to_tidy(phonemize, monkeypatch, unit):
    monkeypatch.setattr(phonemize._espeak, "transcribe", lambda _, phrases: phrases)
    start = time.thread_time()
    phonemize(unit * (50_000 // len(unit)) + "x", "en-us")
    assert time.thread_time() - start < 2
