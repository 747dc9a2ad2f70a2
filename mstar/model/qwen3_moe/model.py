"""Served as the dense families are, with expert parallelism besides."""

from mstar.model.common.decoder.model import DecoderModel
from mstar.model.common.moe.config import SparseConfig


class Qwen3Moe(DecoderModel):
    default_weights = "Qwen/Qwen3-30B-A3B"
    config_type = SparseConfig
    loader = "mstar.model.common.moe.network:SparseDecoder.load"
    parallel = ("tp", "sp", "ep")
