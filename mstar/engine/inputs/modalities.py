"""Checks what a request sends and asks for against what its model takes and gives."""

from mstar.errors import BadRequest
from mstar.graph import Model
from mstar.protocol import GenerateRequest

_MAX_FILES = 64


def check_modalities(request: GenerateRequest, model: Model) -> list[str]:
    """The modalities of its output."""
    accepted, offered = model.input_modalities, model.output_modalities
    if len(request.media) > _MAX_FILES:
        raise BadRequest(f"a request may hold {_MAX_FILES} files, not {len(request.media)}")
    for media in request.media:
        # A model that only listens gets a video's sound.
        if media.modality == "video" and "video" not in accepted and "audio" in accepted:
            media.modality = "audio"
        if media.modality not in accepted:
            raise BadRequest(f"this model takes no {media.modality}, only {', '.join(accepted)}")
    for modality in request.output_modalities or ():
        if modality not in offered:
            raise BadRequest(f"this model gives no {modality!r}, only {', '.join(offered)}")
    return request.output_modalities or [offered[0]]
