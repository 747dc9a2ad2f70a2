"""Files to arrays and back. Decoders go by content, and refuse oversized input from its header."""

from mstar.media.image import decode_image
from mstar.media.sound.decode import decode_audio
from mstar.media.sound.live import SoundFrames
from mstar.media.video import Video, decode_frames, decode_video

__all__ = ["SoundFrames", "Video", "decode_audio", "decode_frames", "decode_image", "decode_video"]
