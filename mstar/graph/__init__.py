"""The model author's API. It imports no torch: tensors appear only in a node's module."""

from mstar.errors import BadRequest, ConfigError, ContextLengthExceeded, StartupError
from mstar.graph.frames import FrameNode
from mstar.graph.handles import Collected, Ref, Segment, Sequence, Splice, Stream, Window, Windows
from mstar.graph.model import Model, Prompt
from mstar.graph.nodes import Node, TokenNode, TokenWalk, Walk, lazy
from mstar.graph.options import ChatOptions, Options, TextOptions
from mstar.graph.policy import Policy
from mstar.graph.request import Request
from mstar.graph.resources import Attention, ContextCache, PagedCache, RecurrentState, StateSlots
from mstar.graph.speech import Voices, output_silence, split_passages, split_sentences
from mstar.graph.text import TextModel, TextPrompt
from mstar.graph.transcription import (
    Recogniser,
    TimedSegment,
    TimedWord,
    Transcript,
    TranscriptionOptions,
    TranscriptionSettings,
    find_loop,
)
from mstar.processing.checkpoint import Checkpoint
from mstar.processing.markdown import strip_markdown
from mstar.processing.preprocessing import PixelSettings, check_log_mel
from mstar.processing.presets import write_toy_tokenizer
from mstar.processing.tokenizer import Tokenizer
from mstar.protocol import GenerateRequest, Media, Message
from mstar.transport.messages import NO_TOKEN, Sampling

__all__ = [
    "NO_TOKEN",
    "Attention",
    "BadRequest",
    "ChatOptions",
    "Checkpoint",
    "Collected",
    "ConfigError",
    "ContextCache",
    "ContextLengthExceeded",
    "FrameNode",
    "GenerateRequest",
    "Media",
    "Message",
    "Model",
    "Node",
    "Options",
    "PagedCache",
    "PixelSettings",
    "Policy",
    "Prompt",
    "Recogniser",
    "RecurrentState",
    "Ref",
    "Request",
    "Sampling",
    "Segment",
    "Sequence",
    "Splice",
    "StartupError",
    "StateSlots",
    "Stream",
    "TextModel",
    "TextOptions",
    "TextPrompt",
    "TimedSegment",
    "TimedWord",
    "TokenNode",
    "TokenWalk",
    "Tokenizer",
    "Transcript",
    "TranscriptionOptions",
    "TranscriptionSettings",
    "Voices",
    "Walk",
    "Window",
    "Windows",
    "check_log_mel",
    "find_loop",
    "lazy",
    "output_silence",
    "split_passages",
    "split_sentences",
    "strip_markdown",
    "write_toy_tokenizer",
]
