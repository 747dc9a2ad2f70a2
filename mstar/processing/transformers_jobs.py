"""The calls into transformers that `transformers_cache` runs. Each writes its result to a folder.

Run as a script, this file does the job that standard input describes. It hides torch from all jobs
that can do without it.
"""

import json
import pkgutil
import sys
from pathlib import Path
from typing import Any

RESULT = "result.json"


def _complete_config(_: Path, class_name: str, settings: dict[str, Any]) -> Any:
    """What that class makes of a model's config, or of a processor's settings."""
    import transformers

    if class_name == "GenerationConfig":
        return transformers.GenerationConfig.from_model_config(settings).to_diff_dict()
    if class_name != "AutoConfig":
        # By its module, since transformers' top level may ask for torchvision in vain.
        loaded = pkgutil.resolve_name(f"transformers.models.{class_name}").from_dict(settings)
        return json.loads(loaded.to_json_string())
    if (model_type := settings.get("model_type", "")) in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type].from_dict(settings).to_dict()
    return settings


def _convert_tokenizer(target: Path, source: str, model_type: str, class_name: str | None) -> Any:
    """Turns whatever tokenizer files a checkpoint has into one tokenizer.json."""
    import transformers

    known = model_type in transformers.CONFIG_MAPPING
    config = (transformers.CONFIG_MAPPING[model_type] if known else transformers.PreTrainedConfig)()
    config.update({"tokenizer_class": class_name})
    # Left unset, the last flag warns about any large vocabulary, Mistral's or not.
    loaded = transformers.AutoTokenizer.from_pretrained(
        source, config=config, trust_remote_code=False, fix_mistral_regex=False
    )
    loaded.backend_tokenizer.no_truncation()
    loaded.backend_tokenizer.no_padding()
    loaded.backend_tokenizer.save(str(target / "tokenizer.json"), pretty=False)
    return {
        "chat_template": loaded.chat_template,
        "special_tokens": loaded.special_tokens_map,
        "eos_token_id": loaded.eos_token_id,
        "vocab_size": len(loaded),
    }


def _inspect_model(_: Path, function: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(function)(*arguments)


_JOBS: dict[str, Any] = {
    "configs": _complete_config,
    "tokenizers": _convert_tokenizer,
    "architectures": _inspect_model,
}


def run(query: str) -> str | None:
    """`query` is JSON: the job's name, its folder, then its arguments. Returns any error."""
    job, target, *arguments = json.loads(query)
    try:
        Path(target, RESULT).write_text(json.dumps(_JOBS[job](Path(target), *arguments)))
    except (KeyboardInterrupt, SystemExit):
        raise
    # The tokenizers package raises plain `Exception`s, and its panics are not even those.
    except BaseException as error:
        return f"{type(error).__name__}: {' '.join(str(error).split()):.600}"
    return None


if __name__ == "__main__":
    asked = sys.stdin.read()
    if _JOBS[json.loads(asked)[0]] is not _inspect_model:
        sys.modules["torch"] = None  # type: ignore[assignment]
    sys.exit(run(asked))
