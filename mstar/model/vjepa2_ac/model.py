"""Frames and a robot's actions in, future latents out. Or a goal in, and the actions out."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from mstar import graph
from mstar.model.common.vjepa.clips import Clip, files_of, read_clip
from mstar.model.common.vjepa.outputs import LATENTS, ClipOptions, output_latents, roll_out
from mstar.model.vjepa2_ac.config import EXTRINSICS_WIDTH, POSE_WIDTH, ActionConfig
from mstar.model.vjepa2_ac.motion import Motion, as_array
from mstar.model.vjepa2_ac.search import DEFAULT_HORIZON, MAX_CANDIDATES, Search

# Candidates are started and scored this many at a time, which bounds the memory of a plan.
_WAVE = 64

_Rows = list[list[float]]


class ActionOptions(ClipOptions, kw_only=True):
    actions: _Rows | None = None
    states: _Rows | None = None
    extrinsics: _Rows | None = None
    mpc: bool | Search = False
    candidates: Annotated[list[_Rows], Meta(max_length=MAX_CANDIDATES)] | None = None
    goal_hidden: _Rows | None = None


@dataclass(kw_only=True)
class ActionPrompt(graph.Prompt):
    clip: Clip
    options: ActionOptions
    # None when the frames are only encoded.
    motion: Motion | None = None
    # The predicted steps that follow the last frame.
    horizon: int = 1
    goal: Clip | np.ndarray | None = None
    candidates: np.ndarray | None = None


class VJepa2AC(graph.Model):
    default_weights = "https://dl.fbaipublicfiles.com/vjepa2/vjepa2-ac-vitg.pt"
    extra_files = ("*.pt",)
    input_modalities = ("video", "image")
    output_modalities = (*LATENTS, "action")
    options_type = ActionOptions
    # It runs on SDPA inside the encoder's graphs in any case, so FlashInfer need not be built.
    resource_defaults: ClassVar = {"vit_attn": {"backend": "dense"}}

    def declare(self) -> None:
        config = self.config = self.checkpoint.read_optional("config.json", ActionConfig)
        vit_attn, attn = config.encoder.attention("vit_attn"), config.cached_attention()
        frame_encoder = graph.lazy("mstar.model.vjepa2_ac.network:load_encoder", config)
        encoder = self.video_encoder = graph.Node(
            "video_encoder", frame_encoder, [vit_attn], max_batch=8, max_cpu_batch=2
        )
        predictor = graph.lazy("mstar.model.vjepa2_ac.network:load_predictor", config)
        self.predictor, self.rollout_predictor, self.ac_predictor_mpc = (
            graph.Node(name, predictor, [attn], max_batch=32, max_cpu_batch=4)
            for name in ("predictor", "rollout_predictor", "ac_predictor_mpc")
        )
        scorer = graph.lazy("mstar.model.vjepa2_ac.network:load_scorer")
        self.mpc_scorer = graph.Node("mpc_scorer", scorer)
        self.encode_only = encoder.walk("prefill_video_encoder_only", "encode")
        self.encode = encoder.walk("prefill_video", "encode")
        self.predict = self.predictor.walk("prefill_video", "roll")
        self.encode_past = encoder.walk("prefill_video_rollout", "encode")
        self.roll = self.rollout_predictor.walk("prefill_video_rollout", "roll")
        self.encode_for_plan = encoder.walk("prefill_video_mpc", "encode")
        self.imagine = self.ac_predictor_mpc.walk("prefill_video_mpc", "imagine")
        self.score = self.mpc_scorer.walk("prefill_video_mpc", "score")

    def prepare(self, request: graph.GenerateRequest, options: ActionOptions) -> ActionPrompt:
        config, files = self.config, files_of(request)
        _check_options(options, request.output_modalities or [])
        goal = self._take_goal(files, options) if options.mpc else None
        # Each frame goes with a row of actions, so a clip that is too long is not thinned out.
        clip = read_clip(files, options.num_frames, config.max_steps + 1, config.shortest_edge)
        if len(clip) > config.max_steps:
            raise graph.BadRequest(
                f"the model takes {config.max_steps} frames at most; set num_frames"
            )
        frames = len(clip) + isinstance(goal, Clip)
        self.check_segments("vit_attn", [config.tokens_per_step] * frames)
        prompt = ActionPrompt(
            prompt_tokens=frames * config.tokens_per_step,
            tensor_dtype=options.latent_dtype,
            clip=clip,
            options=options,
            goal=goal,
            horizon=options.rollout_horizon or (DEFAULT_HORIZON if options.mpc else 1),
        )
        if options.candidates is not None:
            prompt.candidates = as_array("candidates", options.candidates, POSE_WIDTH)
            prompt.horizon = prompt.candidates.shape[1]
        if options.mpc or options.actions is not None:
            prompt.motion = self._motion(options, len(clip), prompt.horizon)
        return prompt

    async def run(self, request: graph.Request, prompt: ActionPrompt) -> None:
        clip, options, motion = prompt.clip, prompt.options, prompt.motion
        if motion is None:
            output_latents(request, clip.encode(self.encode_only, options.form))
        elif options.mpc:
            await self._plan(request, prompt, motion)
        else:
            rolls = options.rollout_horizon is not None
            encode, walk = (self.encode_past, self.roll) if rolls else (self.encode, self.predict)
            controls = motion.controls(motion.actions)
            step = self._step(request.sequence("kv_cache"))
            inputs = {"frames": clip.encode(encode), "first": 0, "controls": controls}
            roll_out(request, walk, options, len(controls), step, **inputs)

    async def _plan(self, request: graph.Request, prompt: ActionPrompt, motion: Motion) -> None:
        """The frames before the last are cached once, and every candidate forks from there."""
        frames, now = prompt.clip.encode(self.encode_for_plan), len(prompt.clip) - 1
        given, past = prompt.goal, request.sequence("kv_cache")
        goal = given.encode(self.encode_for_plan) if isinstance(given, Clip) else given

        def imagine(sequence: graph.Sequence, first: int, controls: np.ndarray) -> graph.Ref:
            step, steps = self._step(sequence), len(controls)
            return self.imagine.loop(
                None, step, limit=steps, frames=frames, first=first, controls=controls
            )

        async def score(candidates: np.ndarray) -> np.ndarray:
            controls, waves, costs = motion.controls(candidates, now), [], []
            for start in range(0, len(controls), _WAVE):
                wave = controls[start : start + _WAVE]
                ends = [imagine(past.fork("candidate"), now, steering) for steering in wave]
                waves.append(self.score(predictions=ends, goal=goal))
                # One wave waits behind the one that runs, so that the device never idles.
                if len(waves) > 1:
                    costs.append(await waves.pop(0))
            return np.concatenate([*costs, await waves.pop()])

        if now:
            imagine(past, 0, motion.controls(motion.actions))
        if prompt.candidates is None:
            search = prompt.options.mpc if isinstance(prompt.options.mpc, Search) else Search()
            plan, costs = await search.run(score, prompt.horizon, request.seed)
        else:
            costs = await score(prompt.candidates)
            plan = prompt.candidates[costs.argmin()]
        if "action" in request.output_modalities:
            request.output("action", plan)
        output_latents(request, costs)

    def _step(self, sequence: graph.Sequence) -> graph.Segment:
        return sequence.segment(self.config.step_length, causal=False)

    def _take_goal(self, files: list[graph.Media], options: ActionOptions) -> Clip | np.ndarray:
        """A goal that is a picture is taken out of `files`."""
        if options.goal_hidden is not None:
            goal = as_array("goal_hidden", options.goal_hidden, self.config.hidden_size)
            if len(goal) != self.config.tokens_per_step:
                raise graph.BadRequest(f"goal_hidden must have {self.config.tokens_per_step} rows")
            return goal.astype(np.float32)
        pictures = [index for index, file in enumerate(files) if file.modality == "image"]
        if not pictures or len(files) < 2:
            raise graph.BadRequest(
                "mpc needs a goal: goal_hidden, or a last picture besides the frames"
            )
        return read_clip([files.pop(pictures[-1])], 1, 1, None)

    def _motion(self, options: ActionOptions, frames: int, horizon: int) -> Motion:
        steps, most = frames + horizon - 1, self.capacity["kv_cache"] // self.config.step_length
        if steps > most:
            raise graph.BadRequest(
                f"{frames} frames and a horizon of {horizon} make {steps} steps, "
                f"and the limit is {most}"
            )
        if not self.config.use_extrinsics:
            options.refuse_idle("with these weights", "extrinsics")

        def rows(name: str, width: int, least: int, used: int) -> np.ndarray:
            given = getattr(options, name) or []
            # Rows about the future would contradict the actions that a plan chooses.
            if len(given) < least or (options.mpc and len(given) > least):
                amount = f"{'' if options.mpc else 'at least '}{least} rows"
                raise graph.BadRequest(
                    f"{name} needs {amount} for {frames} frames, not {len(given)}"
                )
            return as_array(name, given[:used], width) if given else np.empty((0, width))

        taken = frames - 1 if options.mpc else steps
        return Motion(
            rows("actions", POSE_WIDTH, taken, taken),
            rows("states", POSE_WIDTH, frames, steps),
            rows("extrinsics", EXTRINSICS_WIDTH, frames, steps)
            if self.config.use_extrinsics
            else None,
        )


def _check_options(options: ActionOptions, outputs: list[str]) -> None:
    if options.skip_predictor:
        options.refuse_idle("with skip_predictor", "actions", "mpc")
    if options.mpc:
        options.refuse_idle("with mpc", "stream_rollout", "pooling", "latent_dtype")
        if options.candidates is not None:
            options.refuse_idle("with candidates, whose length is the horizon", "rollout_horizon")
            if isinstance(options.mpc, Search):
                raise graph.BadRequest("candidates take the place of a search, so mpc must be true")
        elif "action" not in outputs:
            raise graph.BadRequest("a plan comes as the output modality 'action'; ask for that")
        return
    options.refuse_idle("without mpc", "candidates", "goal_hidden")
    if "action" in outputs:
        raise graph.BadRequest("the output modality 'action' needs mpc")
    if options.actions is None:
        options.refuse_idle("without actions", "states", "extrinsics", "rollout_horizon")
    if options.rollout_horizon is None:
        options.refuse_idle("without rollout_horizon", "stream_rollout")
