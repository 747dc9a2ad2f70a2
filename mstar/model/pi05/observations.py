"""Finds the pictures, the state and the task among the entries that a robot sends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from mstar.graph import BadRequest, Media
from mstar.media import decode_image
from mstar.media.raw import picture_file
from mstar.model.pi05.config import Pi05Config, Settings


@dataclass(frozen=True)
class Robot:
    """What one kind of client calls its entries."""

    cameras: Sequence[str]
    state_keys: Sequence[str]
    # How many columns its client expects, where nothing else says.
    action_dim: int | None = None
    # If so, a picture under another name is refused, as it may be a misspelt camera.
    may_lack_cameras: bool = False

    def pictures(self, observation: Mapping[str, Any]) -> list[Media]:
        names = self.cameras
        if self.may_lack_cameras:
            for name, value in observation.items():
                if getattr(value, "ndim", 0) == 3 and name not in names:
                    raise BadRequest(f"unknown camera {name!r:.80}; they are: {', '.join(names)}")
            names = [name for name in names if name in observation and _is_on(name, observation)]
        return [Media("image", _file(name, _entry(name, observation)), name) for name in names]

    def state(self, observation: Mapping[str, Any]) -> list[float]:
        return [x for key in self.state_keys for x in _numbers(key, _entry(key, observation))]


_DROID = Robot(
    ("observation/exterior_image_1_left", "observation/wrist_image_left"),
    ("observation/joint_position", "observation/gripper_position"),
    action_dim=8,
)
_LIBERO = Robot(("observation/image", "observation/wrist_image"), ("observation/state",), 7)
_OPENPI = Robot(
    ("image/base_0_rgb", "image/left_wrist_0_rgb", "image/right_wrist_0_rgb"),
    ("state",),
    may_lack_cameras=True,
)


def known_robots(config: Pi05Config, settings: Settings) -> list[Robot]:
    if settings.cameras:
        return [Robot(settings.cameras, settings.state_keys or ())]
    features = config.input_features or {}
    own = [name for name, feature in features.items() if feature.type == "VISUAL"]
    trained_on = [Robot(own, ("observation.state",), may_lack_cameras=True)] if own else []
    return [*trained_on, _DROID, _LIBERO, _OPENPI]


def find_robot(robots: Sequence[Robot], observation: Mapping[str, Any]) -> Robot:
    for robot in robots:
        if any(name in observation for name in robot.cameras):
            return robot
    known = "; or ".join(", ".join(robot.cameras) for robot in robots)
    raise BadRequest(
        f"the observation has no known camera ({known}); "
        "the server's model_kwargs.cameras and state_keys can name others"
    )


def task_of(observation: Mapping[str, Any]) -> str:
    task = observation.get("prompt", observation.get("task"))
    if isinstance(task, bytes):
        return task.decode(errors="replace")
    if not isinstance(task, str):
        raise BadRequest("the observation needs the task as a string in 'prompt'")
    return task


def renamed(observation: Mapping[str, Any], rename_map: Mapping[str, str]) -> Mapping[str, Any]:
    for old, new in rename_map.items():
        if old in observation and new in observation and new not in rename_map:
            raise BadRequest(f"the policy reads {old!r} as {new!r}, so send only one of the two")
    return {rename_map.get(name, name): value for name, value in observation.items()}


def letterbox(media: Media, side: int, antialias: bool = True) -> np.ndarray:
    """The whole picture in the middle of a black square. openpi antialiases, and LeRobot not."""
    picture = decode_image(media)
    if picture.size == (side, side):
        return np.asarray(picture)
    ratio = max(picture.size) / side
    width, height = (max(1, int(length / ratio)) for length in picture.size)
    square = np.zeros((side, side, 3), np.uint8)
    top, left = (side - height) // 2, (side - width) // 2
    if antialias:
        resized = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR))
    else:
        resized = _interpolate(np.asarray(picture), height, width)
    square[top : top + height, left : left + width] = resized
    return square


def _interpolate(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """PyTorch's bilinear `interpolate`, which mixes two neighbours however much it shrinks."""
    rows, down = _neighbours(len(pixels), height)
    columns, across = _neighbours(pixels.shape[1], width)
    # With the channels inside the rows, NumPy's inner loops are long.
    channels = (3 * columns[:, :, None] + np.arange(3)).reshape(2, -1)
    lines = pixels.reshape(len(pixels), -1)[rows]
    left, right = (lines.take(part, axis=2).astype(np.float32) for part in channels)
    upper, lower = left + (right - left) * across.repeat(3)
    return np.rint(upper + (lower - upper) * down[:, None]).reshape(height, width, 3)


def _neighbours(length: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Per new pixel, the two old ones around its centre, and the second one's share."""
    centres = ((np.arange(count) + 0.5) * length / count - 0.5).clip(0, length - 1)
    first = centres.astype(int)
    return np.stack([first, np.minimum(first + 1, length - 1)]), (centres - first).astype("f4")


def _entry(name: str, observation: Mapping[str, Any]) -> Any:
    if name not in observation:
        raise BadRequest(f"the observation lacks {name!r}")
    return observation[name]


def _is_on(camera: str, observation: Mapping[str, Any]) -> bool:
    mask = "image_mask/" + camera.removeprefix("image/")
    return all(_numbers(mask, observation.get(mask, True)))


def _numbers(name: str, value: Any) -> list[float]:
    values = value if isinstance(value, list) else [value]
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.size <= 1024:
        values = value.tolist()
    if not all(isinstance(number, int | float) for number in values):
        raise BadRequest(f"{name!r} must be a number or one short row of numbers")
    return list(map(float, values))


def _file(name: str, picture: Any) -> bytes:
    if isinstance(picture, bytes):
        return picture
    shape: Sequence[int] = getattr(picture, "shape", ())
    if len(shape) != 3 or 3 not in (shape[0], shape[2]) or not picture.size:
        raise BadRequest(f"{name!r} must be [height, width, 3], [3, height, width] or a file")
    if picture.dtype.kind == "f" and picture.min() >= 0 and picture.max() <= 1:
        picture = np.rint(255 * picture).astype(np.uint8)
    if picture.dtype != np.uint8:
        raise BadRequest(f"{name!r} must hold uint8, or floats from 0 to 1")
    return picture_file(picture if shape[2] == 3 else picture.transpose(1, 2, 0))
