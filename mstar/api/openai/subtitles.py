"""Timed segments as SubRip and WebVTT."""

import html
from collections.abc import Iterable, Mapping
from typing import Any


def srt(segments: Iterable[Mapping[str, Any]]) -> str:
    # SubRip has no escapes, and an arrow would read as the next cue's times.
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{_line(segment).replace('-->', '→')}\n\n"
        for number, segment in enumerate(segments, 1)
    )


def vtt(segments: Iterable[Mapping[str, Any]]) -> str:
    cues = (f"{_times(s, '.')}\n{html.escape(_line(s), quote=False)}\n\n" for s in segments)
    return f"WEBVTT\n\n{''.join(cues)}"


def _line(segment: Mapping[str, Any]) -> str:
    return " ".join(segment["text"].split())


def _times(segment: Mapping[str, Any], point: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        minutes, seconds = divmod(seconds, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{point}{milliseconds:03}"

    return f"{clock(segment['start'])} --> {clock(segment['end'])}"
