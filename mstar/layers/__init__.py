"""The PyTorch building blocks of a node's module."""

from mstar.layers.attention.base import PagedAttention, RaggedAttention
from mstar.layers.batch import Batch, Capture, Step
from mstar.layers.encoder import EncoderLayer, FeedForward, encode
from mstar.layers.linear import Embedding, FusedLinear, Linear, OutputHead, mark_as_decoder
from mstar.layers.loading.weights import Weights
from mstar.layers.lora.marks import allow_lora, mixes_adapters, refuse_lora
from mstar.layers.module import CodeSampler, FrameModule, NodeModule, TokenModule, TokenRules
from mstar.layers.moe.layer import MixtureOfExperts
from mstar.layers.moe.monitor import ExpertLayers
from mstar.layers.norm import GemmaRMSNorm, RMSNorm
from mstar.layers.ops import swiglu
from mstar.layers.recurrence import Recurrence
from mstar.layers.rotary import Rotary, Rotation

__all__ = [
    "Batch",
    "Capture",
    "CodeSampler",
    "Embedding",
    "EncoderLayer",
    "ExpertLayers",
    "FeedForward",
    "FrameModule",
    "FusedLinear",
    "GemmaRMSNorm",
    "Linear",
    "MixtureOfExperts",
    "NodeModule",
    "OutputHead",
    "PagedAttention",
    "RMSNorm",
    "RaggedAttention",
    "Recurrence",
    "Rotary",
    "Rotation",
    "Step",
    "TokenModule",
    "TokenRules",
    "Weights",
    "allow_lora",
    "encode",
    "mark_as_decoder",
    "mixes_adapters",
    "refuse_lora",
    "swiglu",
]
