"""Finds the files in an upload that is several joined end to end. Decoders stop after the first."""

import re
from collections.abc import Iterator

from mstar.media.allowance import spend

# Each begins with a literal, which `re` finds ten times as fast as a choice. They are long enough
# never to occur by chance.
_WAV, _FLAC, _OGG, _MATROSKA, _MP4, _AIFF, _CAF, _AMR = _STARTS = [
    re.compile(pattern, re.S)
    for pattern in (
        rb"RIFF....WAVE",
        # Ogg wraps a FLAC header in one of its own.
        rb"fLaC(?<!\x7fFLAC....fLaC)[\0\x80]\0\0\x22",
        # The first page of a stream.
        rb"OggS\0\x02\0{8}....\0{4}",
        rb"\x1aE\xdf\xa3.{1,8}B\x86\x81\x01",
        rb"ftyp(?<=\0\0\0.ftyp)[ -~]{4}",
        rb"FORM....AIF[FC]",
        rb"caff\0\x01\0\0desc",
        rb"#!AMR(-WB)?\n",
    )
]
_MP4_SIZE_BYTES, _OGG_HEADER_BYTES = 4, 27
# A search holds the interpreter's lock, so it goes in slices. They overlap by more than any match.
_SLICE, _OVERLAP = 1 << 20, 32
_ID3, _MP3_FRAME = b"ID3", re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef]")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
# Fewer stray bytes than this after a WAV file are padding.
_LEAST_SOUND_BYTES = 512


def split_files(data: memoryview) -> Iterator[memoryview]:
    while end := _next_start(data):
        yield data[:end]
        data = data[end:]
    yield data


def understates_length(data: memoryview) -> bool:
    """Whether a WAV file goes on past its header's size, as when a recorder was interrupted."""
    end = _wav_end(data)
    return end is not None and len(data) - end >= _LEAST_SOUND_BYTES


def _next_start(data: memoryview) -> int | None:
    spend()
    first = _after_tag(data, 0)
    own = next((s for s in _STARTS if s.match(data, first + _MP4_SIZE_BYTES * (s is _MP4))), None)
    if not own:
        return None
    begin = first + 8
    # The other containers may hold these three's headers.
    starts = [_WAV, _FLAC, _OGG] if own in (_WAV, _FLAC, _OGG) else [own]
    if (end := _wav_end(data)) is not None:
        if len(data) - end < _OVERLAP:
            return None
        if _begins_mp3(data, end):
            return end
        begin, starts = end - 1, _STARTS
    while own is _OGG and _OGG.match(data, first) and len(data) > first + _OGG_HEADER_BYTES:
        # Streams that play together have their first pages side by side.
        table = first + _OGG_HEADER_BYTES
        begin = first = table + data[table - 1] + sum(data[table : table + data[table - 1]])
    size = 1 << 12
    while begin < len(data):
        spend()
        found = [
            match.start() - _MP4_SIZE_BYTES * (start is _MP4)
            for start in starts
            if (match := start.search(data, begin, begin + size + _OVERLAP))
        ]
        if found:
            return min(found)
        begin, size = begin + size, min(4 * size, _SLICE)
    return None


def _wav_end(data: memoryview) -> int | None:
    """Where a WAV file's samples, and any chunks and tag after them, end by their stated sizes."""
    if not _WAV.match(data):
        return None
    place, has_samples = 12, False
    while _CHUNK_NAME.match(data, place) and not any(s.match(data, place) for s in _STARTS):
        size = int.from_bytes(data[place + 4 : place + 8], "little")
        if place + 8 + size > len(data):
            break
        spend()
        has_samples |= bytes(data[place : place + 4]) == b"data"
        place += 8 + size
        # Not every writer pads a chunk to an even size.
        place += size % 2 and bytes(data[place : place + 1]) == b"\0"
    if not has_samples:
        return None
    return place if _begins_mp3(data, place) else _after_tag(data, place)


def _begins_mp3(data: memoryview, place: int) -> bool:
    """Samples can look like a frame's header, so a tag or an encoder's mark must go with it."""
    frame = _after_tag(data, place)
    opening = bytes(data[frame : frame + 48])
    marked = frame > place or b"Xing" in opening or b"Info" in opening
    return marked and bool(_MP3_FRAME.match(opening))


def _after_tag(data: memoryview, place: int) -> int:
    if data[place : place + 3] != _ID3:
        return place
    size = sum(byte << 7 * (3 - n) for n, byte in enumerate(data[place + 6 : place + 10]))
    return place + 10 + size
