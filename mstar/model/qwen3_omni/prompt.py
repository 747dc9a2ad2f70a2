"""What the Talker reads before it speaks: a codec token and a text token at each position."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from mstar.graph import NO_TOKEN, BadRequest
from mstar.model.common.qwen_vision.positions import Placed, Timeline
from mstar.model.qwen3_omni.config import Config

# "<|im_start|>assistant\n"
_HEADER = 3


@dataclass(frozen=True)
class TalkerPrompt:
    positions: list[list[int]]
    placed: Placed
    # The indices of the Thinker's tokens whose states take the place of text.
    recalled: list[int]


def talker_prompt(
    config: Config, prompt: Timeline, marks: Collection[int], speaker: int
) -> TalkerPrompt:
    """The user's turns, the reply's header and the voice. Its words come one with each frame."""
    ids, talker = prompt.ids, config.talker_config
    header = ids[-_HEADER:].tolist()
    if header[:-1] != [config.im_start_token_id, config.assistant_token_id]:
        raise BadRequest(
            r"for speech, a raw prompt must end with '<|im_start|>assistant\n'; "
            "or have the chat template applied"
        )
    starts = np.where(ids == config.im_start_token_id, np.arange(len(ids)), 0)
    is_user = ids[np.maximum.accumulate(starts) + 1] == config.user_token_id
    is_media, pad = np.isin(ids, list(marks)), config.tts_pad_token_id
    tags = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id, speaker]
    closing = [
        *((NO_TOKEN, token) for token in header),
        *((tag, pad) for tag in tags),
        (talker.codec_pad_id, config.tts_bos_token_id),
    ]
    text = np.where(is_media, NO_TOKEN, ids)[is_user]
    positions = np.vstack(
        [np.stack([np.full_like(text, NO_TOKEN), text], axis=1), closing]
    ).tolist()
    timeline = Timeline.join([prompt.select(is_user), [pad] * len(closing)])
    return TalkerPrompt(positions, timeline.place(), np.flatnonzero(is_media & is_user).tolist())
