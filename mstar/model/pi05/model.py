"""An observation is encoded, cached as a prefix, and read by the flow that makes the actions."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from mstar import graph
from mstar.model.pi05 import observations, preprocessor
from mstar.model.pi05.config import MAX_CAMERAS, START_TOKEN, Count, Settings, read_config
from mstar.model.pi05.statistics import Statistics, load_statistics

log = logging.getLogger(__name__)

# Relative actions add to the state, and leave as float32.
_LARGEST_STATE = 1e38
# The prompt gives each value of the state as its bin among these.
_BIN_EDGES = np.linspace(-1, 1, 256, endpoint=False)


class Pi05Options(graph.Options, kw_only=True):
    robot_state: list[float] | None = None
    # Where the flow starts, in place of noise from the seed: [horizon, padded action width].
    noise: list[list[Annotated[float, Meta(ge=-100, le=100)]]] | None = None
    action_dim: Count | None = None


@dataclass(kw_only=True)
class Observation(graph.Prompt):
    # [cameras, side, side, 3]
    pixels: np.ndarray
    ids: np.ndarray
    noise: np.ndarray | None
    # Per column of the reply, the state if the column is relative, and otherwise zero.
    origin: np.ndarray


class Pi05(graph.Policy):
    default_weights = "lerobot/pi05_base"
    extra_files = ("policy_preprocessor*.safetensors",)
    companions = {"tokenizer": "google/paligemma-3b-pt-224"}  # noqa: RUF012
    options_type = Pi05Options
    settings_type = Settings

    def declare(self) -> None:
        config = self.config = read_config(self.checkpoint)
        config.chunk_size = self.settings.action_horizon or config.chunk_size
        config.num_inference_steps = self.settings.flow_steps or config.num_inference_steps
        relative = self.settings.relative_actions
        self._relative = config.relative_columns if relative is None else relative
        if max([0, *self._relative, (self.settings.action_dim or 0) - 1]) >= config.max_action_dim:
            raise graph.ConfigError(
                f"an action has {config.max_action_dim} columns", "model_kwargs"
            )
        self._robots = observations.known_robots(config, self.settings)
        saved = preprocessor.read_steps(self.checkpoint)[preprocessor.RENAME].config.rename_map
        self._rename_map = {} if self.settings.cameras else saved
        gemma = config.language
        cache = graph.PagedCache(
            name="kv_cache",
            layers=gemma.num_hidden_layers,
            kv_heads=1,
            head_dim=gemma.head_dim,
            max_seq_len=config.max_prefix,
        )
        attn = cache.attention("attn", gemma.num_attention_heads)
        rows = self.settings.observations_per_step
        limits: dict[str, Any] = {"max_batch": rows, "max_cpu_batch": min(rows, 4)}
        encoder = graph.lazy("mstar.model.pi05.loading:load_encoder", config, self.checkpoint)
        self.vit_encoder = graph.Node("vit_encoder", encoder, **limits)
        llm = graph.lazy("mstar.model.pi05.loading:load_gemmas", config, self.checkpoint)
        self.LLM = graph.Node("LLM", llm, [attn], **limits)
        self.encode, self.prefill = self.vit_encoder.walk("prefill"), self.LLM.walk("prefill")
        self.action_gen = self.LLM.walk("action_gen", gathers=True)

    @property
    def text_vocab_size(self) -> int:
        return self.config.language.vocab_size

    def warm_up(self) -> None:
        _ = self._start_token, self._statistics
        if (self.settings.action_dim or 0) > self._most_columns:
            raise graph.ConfigError(
                f"the robot's action has {self._most_columns} columns", "model_kwargs"
            )

    def describe(self) -> dict[str, Any]:
        return {
            "action_horizon": self.config.chunk_size,
            "image_size": self.config.vision.image_size,
            "has_norm_stats": self._statistics.actions is not None,
        }

    def read_observation(self, observation: Mapping[str, Any]) -> graph.GenerateRequest:
        observation = observations.renamed(observation, self._rename_map)
        robot = observations.find_robot(self._robots, observation)
        options: dict[str, Any] = {}
        if self._most_columns == self.config.max_action_dim and not self.settings.action_dim:
            options["action_dim"] = robot.action_dim
        if robot.state_keys:
            options["robot_state"] = robot.state(observation)
        turn = graph.Message(
            "user", [*robot.pictures(observation), observations.task_of(observation)]
        )
        return graph.GenerateRequest(messages=[turn], options=options)

    def prepare(self, request: graph.GenerateRequest, options: Pi05Options) -> Observation:
        config, cameras = self.config, request.media
        if not 1 <= len(cameras) <= MAX_CAMERAS:
            raise graph.BadRequest(
                f"send from 1 to {MAX_CAMERAS} camera pictures, not {len(cameras)}"
            )
        state = self._state(options.robot_state)
        ids = self._tokenize(request.text, state)
        side, antialias = config.vision.image_size, config.type is None
        pixels = [observations.letterbox(camera, side, antialias) for camera in cameras]
        return Observation(
            pixels=np.stack(pixels),
            ids=np.array(ids, np.int32),
            noise=self._noise(options.noise),
            origin=self._origin(state, options.action_dim),
            prompt_tokens=len(cameras) * config.tokens_per_camera + len(ids),
        )

    async def run(self, request: graph.Request, prompt: Observation) -> None:
        actions = (await self._enqueue(request, prompt))[:, : len(prompt.origin)]
        if not np.isfinite(actions).all():
            raise FloatingPointError("the actions are not finite")
        if scale := self._statistics.actions:
            actions = scale.restore(actions)
        request.output("action", actions + prompt.origin)

    def _enqueue(self, request: graph.Request, prompt: Observation) -> graph.Ref:
        """Apart from `run`, so that the handles are dropped before it waits."""
        kv, pictures = request.sequence("kv_cache"), self.encode(pixels=prompt.pixels)
        prefix = kv.segment(prompt.prompt_tokens, causal=False)
        self.prefill(prefix, pictures=pictures, ids=prompt.ids)
        return self.action_gen(kv, noise=prompt.noise)

    def _state(self, values: list[float] | None) -> np.ndarray:
        state, most = np.array(values or [], float), self.config.max_state_dim
        if len(state) > most or not (abs(state) <= _LARGEST_STATE).all():
            raise graph.BadRequest(
                f"robot_state may hold up to {most} numbers, all finite in float32"
            )
        reads_state = self._statistics.state and self.settings.discrete_state_input
        if not values and (reads_state or self._relative):
            raise graph.BadRequest("this model needs robot_state")
        return state

    def _tokenize(self, task: str, state: np.ndarray) -> list[int]:
        if not (task := task.strip().replace("_", " ").replace("\n", " ")):
            raise graph.BadRequest("send the task as text")
        pieces = [task, "\n"]
        if self.settings.discrete_state_input:
            if scale := self._statistics.state:
                state = scale.normalise(state)
            bins = " ".join(map(str, np.digitize(state, _BIN_EDGES) - 1))
            pieces = [f"Task: {task}{bins and f', State: {bins}'};\nAction: "]
        limit, ids = self.config.tokenizer_max_length, [self._start_token]
        for piece in pieces:
            ids += self.tokenizer.encode(self.tokenizer.escape(piece), limit=limit)
        if len(ids) > limit:
            raise graph.BadRequest(
                f"the task and state take {len(ids)} tokens, and may take {limit}"
            )
        return ids

    def _noise(self, rows: list[list[float]] | None) -> np.ndarray | None:
        if rows is None:
            return None
        horizon, width = self.config.chunk_size, self.config.max_action_dim
        if [len(row) for row in rows] != [width] * horizon:
            raise graph.BadRequest(f"noise must have the shape [{horizon}, {width}]")
        return np.array(rows, np.float32)

    def _origin(self, state: np.ndarray, asked_columns: int | None) -> np.ndarray:
        columns = asked_columns or self.settings.action_dim or self._most_columns
        if columns > self._most_columns:
            raise graph.BadRequest(f"action_dim may be at most {self._most_columns}")
        origin, relative = np.zeros(columns), [c for c in self._relative if c < columns]
        if relative and max(relative) >= len(state):
            raise graph.BadRequest(
                f"robot_state needs {max(relative) + 1} values, as actions add to it"
            )
        origin[relative] = state[relative]
        return origin

    @cached_property
    def _most_columns(self) -> int:
        scale, columns = self._statistics.actions, self.config.robot_action_dim
        return min(columns, len(scale.low)) if scale else columns

    @cached_property
    def _statistics(self) -> Statistics:
        modes = self.config.normalization_mapping
        statistics = load_statistics(self.checkpoint, self.settings.norm_stats, modes)
        if statistics is None and not self.checkpoint.random:
            log.warning(
                "The weights come with no normalisation statistics, so states and actions are in "
                "the model's units, -1 to 1. For a robot's units, set model_kwargs.norm_stats."
            )
        return statistics or Statistics()

    @cached_property
    def _start_token(self) -> int:
        if (token := self.tokenizer.backend.token_to_id(START_TOKEN)) is None:
            raise graph.StartupError(
                f"the tokenizer has no {START_TOKEN}, so it is not PaliGemma's"
            )
        return token
