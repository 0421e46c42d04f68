"""Translates the flags and defaults of `vllm serve` that map to no single setting.

The recipe runs on backend=vllm. Where our default differs from vLLM's, the recipe states vLLM's, so that its export
means the same as the command.
"""

import math

from pipeline.importing import programs
from pipeline.importing.adapters import apply_vllm_adapters
from pipeline.importing.servers import note_default_temperature
from pipeline.importing.steps import ScriptStep, SettingValues
from pipeline.importing.vllm_options import option_key

_TEMPERATURE = "generation.temperature"
_MAX_SEQ_LEN = "limits.max_seq_len"
_MAX_BATCH_SIZE = "limits.max_batch_size"

_DEFAULT_NGRAM_LENGTH = 5
_NGRAM_NAMES = ("ngram", "[ngram]")


def apply_vllm_rules(step: ScriptStep, settings: SettingValues) -> None:
    """Changes `settings` by the rules of `vllm serve`, and adds notes to the step."""
    _apply_default_sampling(step, settings)
    _apply_default_limits(step, settings)
    _apply_model_names(step, settings)
    _apply_nodes(step, settings)
    _apply_speculation(step, settings)
    apply_vllm_adapters(step, settings)

    eager = step.given.get(programs.ENFORCE_EAGER)
    if eager and eager.value != "false":
        settings["backend.cuda_graphs"] = None if eager.value is None else False
    settings.setdefault(option_key("reasoning_parser"), "")  # or we would choose one, which splits each answer in two
    if "serve.host" not in settings:
        step.differences.append(
            f"{step} listened on every address. So does an export's container, but `pipeline serve` and serve.sh "
            "listen on 127.0.0.1. To accept other hosts, add serve.host=0.0.0.0 and set PIPELINE_API_KEY."
        )


def _apply_default_sampling(step: ScriptStep, settings: SettingValues) -> None:
    """Sets how the server samples for a request that does not say, and notes how a run differs."""
    flag = step.given.get(programs.GENERATION_CONFIG)
    if flag and flag.value is None:
        settings.setdefault(_TEMPERATURE, None)
    elif flag and flag.value != "auto":
        settings["generation_config"] = False
        settings.setdefault(_TEMPERATURE, 1.0)
    else:
        settings[option_key("generation_config")] = "auto"

    note_default_temperature(step, settings)
    if _TEMPERATURE not in settings:
        step.differences.append(
            f"{step} sampled as the model's generation_config.json says, or else at temperature 1. So do `pipeline "
            "serve` and `pipeline export` of the recipe. A run is greedy, and so is the server of that run, unless you "
            f"add a temperature, as in {_TEMPERATURE}=1."
        )


def _apply_default_limits(step: ScriptStep, settings: SettingValues) -> None:
    """Gives the recipe the model's whole context by default, and notes the limits that vLLM chooses as it starts."""
    if settings.get(_MAX_SEQ_LEN) == "max":
        step.differences.append(
            f"{step.given[_MAX_SEQ_LEN]} is the longest context that fits. The recipe has the model's whole context. "
            "If that does not fit, `pipeline plan` gives a length that does."
        )
    settings.setdefault(_MAX_SEQ_LEN, "max")
    if _MAX_BATCH_SIZE not in settings:
        step.differences.append(
            f"{step} ran up to 256 sequences at once, or 1,024 on a GPU of 70 GiB or more other than an A100. "
            f"`pipeline plan` shows the recipe's number, and {_MAX_BATCH_SIZE} sets it."
        )


def _apply_model_names(step: ScriptStep, settings: SettingValues) -> None:
    """Sets serve.model_name to the first of the served names. If there are several, all of them become an option."""
    flag = step.given.get(programs.SERVED_NAMES)
    if not flag:
        return
    settings["serve.model_name"] = flag.value[0] if flag.value else None
    if flag.value and len(flag.value) > 1:
        settings[option_key("served_model_name")] = flag.value


def _apply_nodes(step: ScriptStep, settings: SettingValues) -> None:
    """Sets launch.nodes from --nnodes, or else from the number of replicas on a node."""
    flag = step.given.get(programs.NUM_NODES)
    local_replicas = step.given.get(programs.LOCAL_REPLICAS)
    replicas = settings.get("parallel.dp", 1)
    if flag:
        num_nodes = flag.value
    elif local_replicas:
        flag = local_replicas
        num_nodes = math.ceil(replicas / flag.value) if flag.value and isinstance(replicas, int) else None
    else:
        return
    if num_nodes != 1:
        settings["launch.nodes"] = num_nodes
        step.differences.append(
            f"{flag} spans hosts. So does the recipe's export, which has a LeaderWorkerSet. "
            "For a run, add launch=slurm, or launch=hosts with launch.hosts."
        )


def _apply_speculation(step: ScriptStep, settings: SettingValues) -> None:
    """Sets n-gram speculation. Any other method goes into the option `speculative-config`."""
    method = step.given.get(programs.SPECULATION_METHOD)
    draft_model = step.given.get("speculate.model")
    flag = method or draft_model
    if not flag:
        step.drop_setting(settings, "speculate.max_guesses", "No flag names a speculation method or a draft model.")
    elif flag.value in _NGRAM_NAMES:
        settings["speculate.name"] = "ngram"
        settings.pop("speculate.model", None)
        _state_ngram_lengths(settings)
    else:
        _carry_speculation(step, settings)


def _state_ngram_lengths(settings: SettingValues) -> None:
    """Sets the shortest and the longest n-gram as vLLM does: each defaults to the other, or else to 5."""
    keys = [f"{option_key('speculative_config')}.prompt_lookup_{end}" for end in ("min", "max")]
    length = next((settings[key] for key in keys if key in settings), _DEFAULT_NGRAM_LENGTH)
    for key in keys:
        settings.setdefault(key, length)


def _carry_speculation(step: ScriptStep, settings: SettingValues) -> None:
    """Moves the method, the model and the number of draft tokens from `speculate` into vLLM's own option."""
    keys = {
        "method": programs.SPECULATION_METHOD,
        "model": "speculate.model",
        "num_speculative_tokens": "speculate.max_guesses",
    }
    for entry, key in keys.items():
        if key in step.given:
            settings.pop(key, None)
            settings[f"{option_key('speculative_config')}.{entry}"] = step.given[key].value
