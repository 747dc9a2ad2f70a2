"""Frames in and latents out, in the layer that Triton and Dynamo's KServe frontend share."""

import base64
import io
from types import SimpleNamespace

import numpy as np

from mstar.engine.outputs.media import ActionProcessor
from mstar.engine.run import Output
from mstar.graph import Checkpoint
from mstar.integrations.kserve.request import InferRequest
from mstar.integrations.kserve.response import InferResponse
from tests.toys.studio import Robot

FRAMES = np.arange(2 * 4 * 5 * 3, dtype=np.uint8).reshape(2, 4, 5, 3)
STEPS = np.float16([[[1.5, -2]], [[0.25, 8]]])


def test_frames_become_one_video(tmp_path):
    [video] = InferRequest(Robot(Checkpoint(tmp_path), None), {"video_pixels": FRAMES}, {}).media
    assert video.modality == "video"
    np.testing.assert_array_equal(np.load(io.BytesIO(video.data)), FRAMES, strict=True)


async def test_half_precision_is_widened_when_typed_and_kept_in_base64(tmp_path):
    model, outputs = Robot(Checkpoint(tmp_path), None), {}
    processor = ActionProcessor(SimpleNamespace(tensor_dtype="float16"))
    for encoded in (False, True):
        answer = InferResponse(
            model, InferRequest(model, {"return_base64": np.array([encoded])}, {})
        )
        for step in STEPS:
            answer.add(0, processor.encode(Output("action", {}), step))
        outputs |= await answer.take()
    np.testing.assert_array_equal(outputs["action_output"], np.float32(STEPS), strict=True)
    assert b"".join(map(base64.b64decode, outputs["action_base64"])) == STEPS.tobytes()
    assert outputs["action_shape"].tolist() == [2, 1, 2]
