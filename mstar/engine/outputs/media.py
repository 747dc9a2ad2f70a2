"""The output processors for audio, pictures, and arrays such as video and actions."""

import asyncio
import io

import numpy as np
from msgspec.structs import asdict
from PIL import Image

from mstar.engine.outputs.base import ModalityProcessor
from mstar.engine.run import Output
from mstar.errors import RequestError
from mstar.protocol import Chunk

_QUICK_BYTES = 1 << 20


class ArrayProcessor(ModalityProcessor):
    """A chunk for each array."""

    async def read(self, output: Output) -> list[Chunk]:
        return [
            await asyncio.to_thread(self.encode, output, array)
            if self.needs_thread(array)
            else self.encode(output, array)
            for array in map(np.asarray, output.unread.popleft().items)
        ]

    def needs_thread(self, array: np.ndarray) -> bool:
        # A plain copy keeps the GIL anyway, and a thread would make it into fresh pages.
        return array.nbytes > _QUICK_BYTES and array.dtype != self.context.tensor_dtype

    def encode(self, output: Output, array: np.ndarray) -> Chunk:
        dtype = self.context.tensor_dtype
        data = array.astype(np.dtype(dtype).newbyteorder("<"), copy=False).tobytes()
        return Chunk(output.modality, data, {"shape": list(array.shape), "dtype": dtype})


class ActionProcessor(ArrayProcessor):
    def encode(self, output: Output, array: np.ndarray) -> Chunk:
        return super().encode(output, _finite(output, array))


class ImageProcessor(ArrayProcessor):
    def needs_thread(self, array: np.ndarray) -> bool:
        return True

    def encode(self, output: Output, array: np.ndarray) -> Chunk:
        Image.fromarray(array).save(file := io.BytesIO(), "PNG", compress_level=1)
        return Chunk(output.modality, file.getvalue())


class AudioProcessor(ArrayProcessor):
    def needs_thread(self, array: np.ndarray) -> bool:
        return array.nbytes > _QUICK_BYTES

    def encode(self, output: Output, array: np.ndarray) -> Chunk:
        pcm = (_finite(output, array).clip(-1, 1) * 32767).round().astype("<i2")
        return Chunk(output.modality, pcm.tobytes(), dict(output.metadata))

    def finish(self, last: Chunk) -> None:
        run, usage = self.context.run, self.context.usage
        ends = [output.end for output in run.outputs if output.modality == "audio" and output.end]
        usage.completion_tokens += sum(end.fed_items for end in ends)
        if any(end.reason == "length" for end in ends):
            options = asdict(run.options)
            limits = [options[name] for name in options if name.endswith("max_output_tokens")]
            # Unless it is as long as its request allowed. Not every model counts tokens.
            if all(not limit or 0 < usage.completion_tokens < limit for limit in limits):
                last.metadata["truncated"] = True


def _finite(output: Output, array: np.ndarray) -> np.ndarray:
    """A client could not tell such samples from silence, and a robot would act on such actions."""
    if not np.isfinite(array).all():
        raise RequestError(f"the model failed: its {output.modality} output is NaN or infinite")
    return array
