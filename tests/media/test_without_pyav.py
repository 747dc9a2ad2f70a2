"""Some hosts lack PyAV, and should lose only the formats that need it."""

import subprocess
import sys

import pytest

from mstar.errors import BadRequest
from mstar.media import decode_audio
from mstar.protocol import Media
from tests.support.samples import recording, tone


def test_the_server_and_every_family_import():
    script = (
        "import sys; sys.modules['av'] = None\n"
        "import mstar.cli.main, mstar.server.app\n"
        "from mstar.registry import families, find_family\n"
        "for name in families(): find_family(name)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_plain_formats_decode_and_the_others_name_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    for kind in ("WAV", "FLAC", "OGG"):
        media = Media("audio", recording(tone(1), 16_000, kind))
        assert len(decode_audio(media, 8000, 10)) == 8000
    with pytest.raises(BadRequest, match="need the package 'av'"):
        decode_audio(Media("audio", recording(tone(1), 16_000, "MP3")), 8000, 10)
