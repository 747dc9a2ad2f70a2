"""From a request's files to what the encoders read and the tokens that stand for it."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from mstar.graph import BadRequest, Media
from mstar.media import decode_audio
from mstar.model.common.qwen_audio.config import HOP, SAMPLE_RATE
from mstar.model.common.qwen_vision.config import Preprocessing
from mstar.model.common.qwen_vision.positions import AXES, UNIT, Timeline, grid
from mstar.model.common.qwen_vision.views import View, VisionProcessor
from mstar.model.qwen3_omni.config import ThinkerConfig
from mstar.model.qwen3_omni.options import OmniOptions

# The makers' limit.
MAX_AUDIO_SECONDS = 40 * 60
# One window of the spectrogram.
_MIN_SAMPLES = 400


@dataclass
class Attachment:
    """One file. A video that is heard as well has both views and samples."""

    # What takes the place of its mark in the prompt.
    timeline: Timeline
    views: list[View] = field(default_factory=list)
    samples: np.ndarray | None = None
    # For a video that is heard: per token, its place among the views' tokens and then the sound's.
    order: list[int] | None = None
    # A digest for each embedding that it makes.
    keys: list[bytes] = field(default_factory=list)


class MediaReader:
    def __init__(self, config: ThinkerConfig, preprocessing: Preprocessing) -> None:
        self._config = config
        self._processor = VisionProcessor(config.vision_config, preprocessing)
        self.marks = {
            "image": config.image_token_id,
            "audio": config.audio_token_id,
            "video": config.video_token_id,
        }

    def read(self, media: Media, options: OmniOptions, room: int) -> Attachment:
        """Sound that could not fit in `room` tokens is not decoded to its end."""
        if media.modality == "audio":
            return self._hear(media, room)
        if media.modality == "image":
            return self._see([self._processor.picture(media)], self._config.image_token_id)
        views = self._processor.video(media, options.video_fps, options.max_video_frames)
        seen = self._see(views, self._config.video_token_id)
        if not options.use_audio_in_video:
            return seen
        return self._interleave(seen, self._hear(media, room))

    def _hear(self, media: Media, room: int) -> Attachment:
        count = self._config.audio_config.token_count
        seconds = min(MAX_AUDIO_SECONDS, -(-room // count(SAMPLE_RATE // HOP)))
        samples = decode_audio(media, SAMPLE_RATE, seconds)
        if len(samples) < _MIN_SAMPLES:
            raise BadRequest(f"{media.label} is shorter than {_MIN_SAMPLES / SAMPLE_RATE:g} s")
        timeline = Timeline.of_line([self._config.audio_token_id] * count(len(samples) // HOP))
        return Attachment(timeline, samples=samples, keys=[hashlib.sha256(samples.data).digest()])

    def _see(self, views: list[View], mark: int) -> Attachment:
        first = views[0]
        seconds = np.array([view.second - first.second for view in views])
        times = seconds * self._config.position_id_per_seconds * UNIT
        offsets = grid(first.rows, first.columns, times)
        offsets[1:] *= UNIT
        timeline = Timeline.of_block(np.full(offsets.shape[1], mark), offsets)
        return Attachment(timeline, views, keys=[view.key for view in views])

    def _interleave(self, seen: Attachment, heard: Attachment) -> Attachment:
        """In order of time, and at one time the picture first."""
        ids = np.concatenate([seen.timeline.ids, heard.timeline.ids])
        # Sound counts up on every axis.
        sound = np.tile(UNIT * np.arange(len(heard.timeline)), (AXES, 1))
        offsets = np.hstack([seen.timeline.offsets, sound])
        order = np.argsort(offsets[0], kind="stable")
        start, end = self._config.audio_start_token_id, self._config.audio_end_token_id
        timeline = Timeline.join([[start], Timeline.of_block(ids[order], offsets[:, order]), [end]])
        key = hashlib.sha256(b"".join(seen.keys + heard.keys)).digest()
        return Attachment(timeline, seen.views, heard.samples, order.tolist(), [key])
