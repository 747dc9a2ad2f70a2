"""The steps that LeRobot saved with a policy, which it runs in place of what the config says."""

from collections import defaultdict

from msgspec import Struct, field

from mstar.graph import Checkpoint, StartupError

FILE = "policy_preprocessor.json"
RENAME, NORMALIZER = "rename_observations_processor", "normalizer_processor"
RELATIVE, TOKENIZER = "relative_actions_processor", "tokenizer_processor"
# The last three have no setting that changes an action.
_KNOWN = (
    RENAME,
    NORMALIZER,
    RELATIVE,
    TOKENIZER,
    "to_batch_processor",
    "device_processor",
    "pi05_prepare_state_tokenizer_processor_step",
)


class StepSettings(Struct):
    rename_map: dict[str, str] = field(default_factory=dict)
    norm_map: dict[str, str] | None = None
    enabled: bool | None = None
    exclude_joints: list[str] = field(default_factory=list)
    action_names: list[str] | None = None
    max_length: int | None = None


class Step(Struct):
    registry_name: str | None = None
    # Names a step that is not in LeRobot's registry.
    class_path: str | None = field(default=None, name="class")
    config: StepSettings = field(default_factory=StepSettings)
    state_file: str | None = None


class _Pipeline(Struct):
    steps: list[Step] = field(default_factory=list)


def read_steps(checkpoint: Checkpoint) -> dict[str, Step]:
    """By name. One that the policy lacks reads as a step with no settings."""
    steps = checkpoint.read_optional(FILE, _Pipeline).steps
    found = {str(step.registry_name or step.class_path): step for step in steps}
    if older := found.pop("delta_actions_processor", None):
        found[RELATIVE] = older
    for name, step in found.items():
        if name not in _KNOWN and step.config.enabled is not False:
            raise StartupError(f"{checkpoint.folder / FILE} has the unsupported step {name!r}")
    return defaultdict(Step, found)
