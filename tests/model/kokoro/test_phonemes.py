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
    ("en-us", "**Button** - bottle, 3.5", "bˈʌtn — bˈɑTᵊl, θɹˈi pˈYnt fˈIv"),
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
        ("6*7, 2**8 or x^2", "six times seven, two to the power of eight or x squared"),
        ("9 - 4 = 10/2", "nine minus four equals ten divided by two"),
        ("3 < 8, x >= -2", "three is less than eight, x is greater than or equal to minus two"),
        ("$5M, $20k", "five million dollars, twenty thousand dollars"),
        ("€2bn or $5-$10", "two billion euros or five to ten dollars"),
        ("$5.50, $1 or £0.01", "five dollars and fifty cents, one dollar or one penny"),
        ("$1500/month", "one thousand five hundred dollars per month"),
        ("$10 - $3 = 7€", "ten dollars minus three dollars equals seven euros"),
        ("1000 or 2345", "one thousand or two thousand three hundred and forty five"),
        ("1905, 1914-1918", "nineteen oh five, nineteen fourteen to nineteen eighteen"),
        ("the 1990s", "the nineteen nineties"),
        ("Jan. 5 or May 21-22", "January fifth or May twenty first to twenty second"),
        ("on 2024-03-15", "on the fifteenth of march twenty twenty four"),
        ("3:00, or 9:30 a.m. sharp", "three o'clock, or nine thirty A-M sharp"),
        ("3 m, 1 kg, 72°F", "three meters, one kilogram, seventy two degrees Fahrenheit"),
        ("5-10% of 1 1/2 tsp", "five to ten percent of one and a half teaspoons"),
        ("555-0100, 500-1000", "five five five, zero one zero zero, five hundred to one thousand"),
        ("4.5/5, 6 x 7", "four point five slash five, six times seven"),
        ("wait 30s in my 30s", "wait thirty seconds in my thirties"),
        ("100s of PIN 0042", "hundreds of PIN zero zero four two"),
        ("#1, ~5, .5", "number one, about five, zero point five"),
        ("Python 3.11.7", "Python three point eleven point seven"),
        ("Mr. J. Smith vs. me", "Mr J Smith versus me"),
        ("Mt. Hood is No. 5", "Mount Hood is number five"),
        ('Sun said "Sat down" 2 times', 'Sun said "Sat down" two times'),
    ],
)
def test_english_figures_and_titles_are_spelled_out(text, spoken):
    assert spell_out(text) == spoken


@pytest.mark.parametrize(
    ("language", "text", "reading"),
    [
        ("en-us", "Say 你好, Привет or Αθήνα.", "Say NiHao, Privet or Athina."),
        ("en-us", "𝐛𝐨𝐥𝐝 ＡＢ", "bold AB"),
        ("en-us", "World War II", "World War two"),
        ("es", "6*7 < 50", "6 por 7 menor que 50"),
        ("fr", "9 - 4 = 5", "9 moins 4 = 5"),
    ],
)
def test_what_espeak_would_skip_or_spell_is_read(phonemize, language, text, reading):
    assert phonemize(text, language) == phonemize(reading, language)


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
    (killed := phonemize._espeak._sidecar.process).kill()
    killed.wait()
    assert phonemize("yes", "en-us") == "jˈɛs"

    (stuck := phonemize._espeak._sidecar.process).send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(espeak, "_SECONDS_PER_CALL", 0.1)
        with pytest.raises(BadRequest, match="failed to read 'no'"):
            phonemize("no", "en-us")
    assert phonemize("yes", "en-us") == "jˈɛs"

    last = phonemize._espeak._sidecar.process
    del phonemize
    assert [stuck.poll(), last.poll()] == [-signal.SIGKILL] * 2


def test_a_long_text_lets_a_short_one_in_and_stops_when_abandoned(monkeypatch):
    phonemize, context, allowance = Phonemizer(), contextvars.Context(), Allowance()
    context.run(ALLOWANCE.set, allowance)
    phonemize.warm_up()
    reader, queued = phonemize._espeak, []
    submit = reader._thread.submit

    def note(*work):
        queued.append(future := submit(*work))
        return future

    monkeypatch.setattr(reader._thread, "submit", note)
    reader._sidecar.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(2) as pool:
        long = pool.submit(context.run, phonemize, "😀" * 2000, "en-us")
        while not queued:
            time.sleep(0.01)
        short = pool.submit(phonemize, "yes", "en-us")
        while len(queued) < 2:
            time.sleep(0.01)
        allowance.abandoned = True
        reader._sidecar.process.send_signal(signal.SIGCONT)
    assert short.result() == "jˈɛs"
    assert isinstance(long.exception(), Aborted)


@pytest.mark.parametrize("unit", [".", "#", "-", " -", "[", "[a](/", "$1,", "1", "1:", "_"])
def test_no_run_of_marks_is_slow_to_tidy(phonemize, monkeypatch, unit):
    monkeypatch.setattr(phonemize._espeak, "transcribe", lambda _, phrases: phrases)
    start = time.thread_time()
    phonemize(unit * (50_000 // len(unit)) + "x", "en-us")
    assert time.thread_time() - start < 2
