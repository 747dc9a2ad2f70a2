"""What every model that writes text shares: prompts, sampling defaults and stop tokens."""

from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from msgspec import structs

from mstar.errors import BadRequest
from mstar.graph.grammar.reply import FORMAT_OPTIONS, after_reasoning, checked_grammar
from mstar.graph.model import Model, Prompt
from mstar.graph.nodes import TokenNode
from mstar.graph.options import ChatOptions, CompletionOptions, Options, TextOptions, first_given
from mstar.graph.template_options import asks_to_think, refuse_template_options, template_variables
from mstar.processing.checkpoint import Checkpoint
from mstar.processing.generation import GenerationConfig, configured_end_tokens, refuse_other_heads
from mstar.processing.grammar_compiler import GrammarCompiler
from mstar.processing.reasoning import ReasoningFormat, find_reasoning_format
from mstar.processing.tokenizer_loader import LoadedTokenizer, has_tokenizer
from mstar.processing.tool_format import NO_TOOLS, CallFormat, find_call_format
from mstar.protocol import GenerateRequest, Media
from mstar.transport.messages import Sampling

Piece = TypeVar("Piece", bound=Sized)

_BRIEF_TOKENS, _BRIEF_CHARACTERS, _BRIEF_TURNS = 4096, 400, 8
# What transformers applies to a checkpoint that samples, and so leaves out when it saves one.
_TOP_K = 50
# Enough of the end of a prompt to hold a tag that is spelt out, and white space.
_TAIL_TOKENS = 16
_BANNED = -1e4


@dataclass(kw_only=True)
class TextPrompt(Prompt):
    ids: list[int]
    sampling: Sampling
    max_tokens: int
    # Tells prompts with equal tokens and different media apart, when a replica is chosen.
    media_key: bytes = b""
    # `TextModel` sets these two. The first is None unless the reply may begin with reasoning.
    reasoning: ReasoningFormat | None = None
    # The special tokens that the parsers of the reply need to see, with their text.
    shown_tokens: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if (least := self.sampling.min_tokens) > self.max_tokens:
            raise BadRequest(f"min_tokens is {least}, but max_tokens is only {self.max_tokens}")


class TextModel(Model):
    options_type: ClassVar[type[Options]] = ChatOptions

    def __init__(self, checkpoint: Checkpoint, settings: Any) -> None:
        super().__init__(checkpoint, settings)
        self._mask: str | None = None
        self._chats = issubclass(self.options_type, ChatOptions)
        has_file = self._chats and checkpoint.has("generation_config.json")
        if has_file and (banned := self._generation_config.banned_tokens):
            self._mask = "suppress_tokens"
            for node in self._token_nodes:
                own = [token for token in banned if 0 <= token < node.vocab_size]
                node.masks = {**(node.masks or {}), self._mask: own}

    def use_chat_template(self, template: str) -> None:
        if not self._chats:
            super().use_chat_template(template)
        self.chat_template = template
        vars(self).pop("tokenizer", None)

    def warm_up(self) -> None:
        super().warm_up()
        _ = self.end_tokens
        if self.grammars:
            refuse_other_heads(self.checkpoint)
            self._generation_config.refuse_unsupported(self.checkpoint, masked=bool(self._mask))
            self.tokenizer.check_template(self._typed_parts)
            _ = self.call_format, self.reasoning_format, self.tokenizer.unescaping_backend

    @cached_property
    def grammars(self) -> GrammarCompiler | None:
        """None for a model whose options cannot constrain its reply."""
        return GrammarCompiler(self.tokenizer_files, self.end_tokens) if self._chats else None

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How the chat template writes a tool call. None if it does not, or in an unknown way."""
        return find_call_format(self.tokenizer, self._typed_parts)

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        return find_reasoning_format(self.tokenizer) if self._chats else None

    def make_prompt(self, request: GenerateRequest, options: Any) -> Prompt:
        """Whether the model reasons first shows only in the finished prompt."""
        prompt = self.prepare(request, options)
        if not (isinstance(prompt, TextPrompt) and isinstance(options, ChatOptions)):
            return prompt
        tags = list(self.call_format.tags) if options.tools and self.call_format else []
        reasoning = self._reasoning_after(prompt.ids, request)
        if reasoning and asks_to_think(request.options) is False:
            prompt.sampling = self._without_reasoning(prompt.sampling, reasoning)
        if reasoning:
            prompt.reasoning = reasoning
            tags += [reasoning.opening, reasoning.closing]
            if grammar := prompt.sampling.grammar:
                grammar = after_reasoning(grammar, options, reasoning, self.tokenizer)
                prompt.sampling = structs.replace(prompt.sampling, grammar=grammar)
        for text in tags:
            if text in self.tokenizer.reserved and text not in self.tokenizer.markers:
                prompt.shown_tokens[self.tokenizer.reserved[text]] = text
        return prompt

    def is_brief(self, request: GenerateRequest) -> bool:
        """Whether its prompt and `sampling` take well under a millisecond, any files aside."""
        raw, options = request.raw_prompt, request.options
        keywords = (options.get("chat_template_kwargs") or {}).values()
        if any(map(options.get, ("tools", *FORMAT_OPTIONS))):
            return False
        if not all(isinstance(value, bool) for value in keywords):
            return False
        if isinstance(raw, list):
            return len(raw) <= _BRIEF_TOKENS
        turns = request.messages
        if len(turns) > _BRIEF_TURNS or any(t.tool_calls or t.reasoning_content for t in turns):
            return False
        return len(raw or request.text) <= _BRIEF_CHARACTERS

    def prompt_ids(self, request: GenerateRequest, node: TokenNode, cache: str) -> list[int]:
        """The request's raw prompt, or its messages in the chat template, as tokens."""
        limit, raw = self.capacity[cache], request.raw_prompt
        if raw is not None:
            refuse_template_options(request)
        special = request.options.get("add_special_tokens", raw is not None)
        if isinstance(raw, list):
            if "add_special_tokens" in request.options and not request.detokenize:
                raise BadRequest("the frontend tokenizes, so add_special_tokens cannot be set")
            ids = raw
        elif raw is not None:
            ids = self.tokenizer.encode(raw, special=special, limit=limit)
        elif request.text or request.media:
            ids = self.tokenizer.encode(self.render_chat(request), special=special, limit=limit)
        else:
            ids = []
        if not ids:
            raise BadRequest("the prompt is empty")
        if min(ids) < 0 or max(ids) >= node.vocab_size:
            raise BadRequest(f"prompt token ids must be between 0 and {node.vocab_size - 1}")
        return ids

    def expand_placeholders(
        self,
        ids: list[int],
        media: list[Media],
        marks: Mapping[str, int],
        cache: str,
        expand: Callable[[Media, int], Iterable[Piece]],
        asked: int | None = None,
    ) -> list[list[int] | Piece]:
        """The runs of tokens around the placeholders, and between them each file's pieces.

        `marks` has each modality's placeholder. `expand` gets a file and how many tokens the cache
        has room for, and gives pieces whose lengths are in tokens. `asked` is the output's length.
        """
        files = {m: [file for file in media if marks[file.modality] == m] for m in marks.values()}
        for mark, own in files.items():
            if (count := ids.count(mark)) != len(own):
                name = self.tokenizer.backend.id_to_token(mark)
                raise BadRequest(f"the prompt has {count} {name} marks for {len(own)} files")
        pieces: list[list[int] | Piece] = []
        start, length = 0, len(ids)
        for place in [place for place, token in enumerate(ids) if token in files] if media else ():
            # What cannot fit is refused before any further file is decoded.
            self.output_budget(cache, length, asked)
            made = list(expand(files[ids[place]].pop(0), self.capacity[cache] - length))
            pieces += [ids[start:place], *made]
            start, length = place + 1, length + sum(map(len, made)) - 1
        return [*pieces, ids[start:]]

    def output_budget(self, cache: str, prompt_tokens: int, asked: int | None) -> int:
        """A chat that sets no length has the checkpoint's `max_new_tokens`, if that fits."""
        budget = super().output_budget(cache, prompt_tokens, asked)
        default = None if asked or not self._chats else self._generation_config.max_new_tokens
        return min(budget, default or budget)

    def sampling(self, options: TextOptions) -> Sampling:
        """The request's choices over the defaults in the checkpoint's generation config."""
        defaults = self._generation_config
        stop_tokens = set(options.stop_token_ids)
        if not options.ignore_eos:
            stop_tokens.update(self.end_tokens)
        temperature = first_given(defaults.temperature, 1.0) if defaults.do_sample else 0.0
        top_k = _TOP_K if defaults.do_sample else 0
        extra = options if isinstance(options, CompletionOptions) else CompletionOptions()
        return Sampling(
            temperature=first_given(options.temperature, temperature),
            top_k=max(0, first_given(options.top_k, defaults.top_k, top_k)),
            top_p=first_given(options.top_p, defaults.top_p, 1.0),
            min_p=first_given(options.min_p, defaults.min_p, 0.0),
            repetition_penalty=first_given(
                options.repetition_penalty, defaults.repetition_penalty, 1.0
            ),
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            stop_tokens=frozenset(stop_tokens),
            mask=self._mask,
            logprobs=options.logprobs,
            logit_bias=extra.token_biases(self.text_vocab_size or 0) if extra.logit_bias else (),
            min_tokens=extra.min_tokens,
            prompt_logprobs=extra.prompt_logprobs,
            grammar=self._grammar(options) if isinstance(options, ChatOptions) else None,
        )

    def render_chat(self, request: GenerateRequest) -> str:
        """The messages in the chat template, with one placeholder for each file."""
        # The tools go to the template as the client wrote them, since it prints them.
        options, messages = request.options, request.messages
        tools = None if options.get("tool_choice") == "none" else options.get("tools")
        involves_tools = tools or any(turn.tool_calls or turn.role == "tool" for turn in messages)
        if involves_tools and not self.call_format:
            raise BadRequest(NO_TOOLS)
        if involves_tools and self.call_format:
            messages = list(map(self.call_format.for_template, messages))
        variables = template_variables(options, self.tokenizer)
        return self.tokenizer.render_chat(
            messages, typed_parts=self._typed_parts, tools=tools, **variables
        )

    def _reasoning_after(self, ids: list[int], request: GenerateRequest) -> ReasoningFormat | None:
        if not (tags := self.reasoning_format):
            return None
        ending = self.tokenizer.decode(ids[-_TAIL_TOKENS:], special=True).rstrip()
        if ending.endswith(tags.opening):
            return replace(tags, is_open=True)
        if request.options.get("continue_final_message"):
            begun = "".join(part for part in request.messages[-1].parts if isinstance(part, str))
            if begun.lstrip().startswith(tags.opening) and tags.closing not in begun:
                return replace(tags, is_open=True)
            if begun:
                return None
        # A frontend that detokenizes for itself has also applied the chat template itself.
        is_chat = request.raw_prompt is None or not request.detokenize
        return tags if is_chat and not ending.endswith(tags.closing) else None

    def _without_reasoning(self, sampling: Sampling, tags: ReasoningFormat) -> Sampling:
        """For a prompt that leaves room for reasoning although the client switched it off."""
        if tags.is_open:
            raise BadRequest("reasoning cannot be switched off, since the prompt has begun it")
        if (opening := self.tokenizer.reserved.get(tags.opening)) is None:
            return sampling
        biases = dict(sampling.logit_bias) | {opening: _BANNED}
        return structs.replace(sampling, logit_bias=tuple(biases.items()))

    def _grammar(self, options: ChatOptions) -> str | None:
        assert self.grammars
        grammar = checked_grammar(options, self.call_format, self.tokenizer, self.grammars)
        if grammar and options.ignore_eos:
            raise BadRequest(
                "ignore_eos cannot go with response_format, structured_outputs or tools"
            )
        return grammar

    @property
    def _typed_parts(self) -> bool:
        return len(self.input_modalities) > 1

    @property
    def text_vocab_size(self) -> int | None:
        return max((node.vocab_size for node in self._token_nodes), default=None)

    @property
    def _token_nodes(self) -> list[TokenNode]:
        return [node for node in self.nodes.values() if isinstance(node, TokenNode)]

    @cached_property
    def end_tokens(self) -> list[int]:
        """Those that end a reply: any that either config or the tokenizer names."""
        ends = configured_end_tokens(self.checkpoint, self._generation_config)
        if has_tokenizer(self.tokenizer_files):
            own = LoadedTokenizer(self.tokenizer_files).settings.eos_token_id
            ends |= set() if own is None else {own}
        return sorted(end for end in ends if 0 <= end < (self.text_vocab_size or end + 1))

    @cached_property
    def _generation_config(self) -> GenerationConfig:
        return self.checkpoint.generation(GenerationConfig)
