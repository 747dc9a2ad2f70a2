"""Served as the dense families are, with expert parallelism besides."""

from typing import Any

from mstar.model.common.decoder.model import DecoderModel
from mstar.model.common.moe.config import SparseConfig


class Qwen3Moe(DecoderModel):
    default_weights = "Qwen/Qwen3-30B-A3B"
    config_type = SparseConfig
    parallel = ("tp", "sp", "ep")

    def _build(self, weights: Any) -> Any:
        from mstar.model.common.decoder.network import load_decoder
        from mstar.model.common.moe.network import SparseDecoder

        return load_decoder(self.config, weights, kind=SparseDecoder)
