"""Translates the flags of TensorRT-LLM's convert, build and run scripts that map to no single setting.

Each rule changes the settings that one step gives, and adds notes to that step.
"""

from pipeline.config.synonyms import ADVICE_BY_OPTION
from pipeline.importing import programs
from pipeline.importing.steps import ScriptStep, SettingValues

# Flags that a recipe never needs, by key.
_ADVICE_BY_UNNEEDED_KEY = {
    programs.ATTENTION_DTYPE: ADVICE_BY_OPTION["gpt_attention_plugin"],
    programs.MULTI_MODEL: "`pipeline serve` serves one model.",
    programs.MAX_NUM_TOKENS: ADVICE_BY_OPTION["max_num_tokens"],
}


def apply_engine_flow_rules(step: ScriptStep, settings: SettingValues, earlier_settings: SettingValues) -> None:
    """Changes `settings` by every rule that the step's flags call for, and adds notes to the step.

    `earlier_settings` are those of the steps before this one.
    """
    _apply_input_folder(step, settings)
    for key, advice in _ADVICE_BY_UNNEEDED_KEY.items():
        if key in step.given:
            step.leave_out(step.given[key].shown, advice)
    if programs.USE_WEIGHT_ONLY in step.given:
        settings.setdefault("dtype.weights", "int8")
    _apply_output_limit(step, settings)
    _apply_prompts(step, settings)
    _apply_truncation(step, settings, earlier_settings)
    if step.program is programs.RUN:
        _apply_sampling(step, settings)


def _apply_input_folder(step: ScriptStep, settings: SettingValues) -> None:
    """Sets `engine` to an engine that no step builds. A checkpoint that no step converts is left out."""
    folder = step.given.get(programs.INPUT_DIR)
    if not folder or step.producer:
        return
    if step.program.stage == "run":
        settings["engine"] = folder.value
    else:
        step.leave_out(folder.shown, ADVICE_BY_OPTION["checkpoint_dir"])


def _apply_output_limit(step: ScriptStep, settings: SettingValues) -> None:
    """Sets limits.max_seq_len to the sum of a builder's input and output limits.

    The output limit is left out if limits.max_seq_len is already set, or if the input limit is not a known number. A
    builder that also generates gets generation.max_new_tokens too.
    """
    max_output = step.known_value(programs.MAX_OUTPUT_LEN)
    if not max_output:
        return
    if step.program.runs_as_rank:  # such a builder also generates that many tokens
        settings["generation.max_new_tokens"] = max_output.value

    max_input = step.known_value("limits.max_input_len")
    if "limits.max_seq_len" in settings:
        step.leave_out(max_output.shown, "limits.max_seq_len counts the answer too.")
    elif max_input and isinstance(max_input.value, int):
        settings["limits.max_seq_len"] = max_input.value + max_output.value
    else:
        step.leave_out(max_output.shown, "Set limits.max_seq_len to this value plus the longest prompt.")


def _apply_prompts(step: ScriptStep, settings: SettingValues) -> None:
    """Drops a prompt file of token ids, and prompt text that a file replaces. Turns chat off for the prompts left."""
    file = settings.get("prompts.file") or ""
    if file.endswith((".csv", ".npy")):
        step.drop_setting(settings, "prompts.file", "The file holds token ids, but prompts.file takes text.")
    if "prompts.file" in settings:
        step.drop_setting(settings, "prompts.text", "--input_file replaces this flag.")
    if "prompts.file" in settings or "prompts.text" in settings:
        settings["prompts.chat"] = False  # run.py applies no chat template


def _apply_truncation(step: ScriptStep, settings: SettingValues, earlier_settings: SettingValues) -> None:
    """Sets prompts.overflow=keep_end for run.py's --max_input_length.

    If the script builds the engine and gives it no length limit, this length sets one. Otherwise it is left out.
    """
    length = step.known_value(programs.TRUNCATION_LENGTH)
    if not length:
        return
    settings["prompts.overflow"] = "keep_end"

    has_length_limit = "limits.max_input_len" in earlier_settings or "limits.max_seq_len" in earlier_settings
    token_budget = step.engine_value(programs.MAX_NUM_TOKENS)
    if not step.producer or has_length_limit:
        step.leave_out(length.shown, "Prompts are cut to the engine's own limit.")
    elif token_budget and length.value > token_budget.value:
        settings["limits.max_seq_len"] = "max"  # no engine was built for that length, and the model may hold less
    else:
        settings["limits.max_input_len"] = length.value


def _apply_sampling(step: ScriptStep, settings: SettingValues) -> None:
    """Sets run.py's default temperature if it sampled. Drops the sampling settings if it was greedy or used beams.

    TensorRT-LLM is greedy when top_k is 1, its default. We are greedy at temperature 0.
    """
    top_k = settings.get("generation.top_k", 1)
    top_p = settings.get("generation.top_p", 0)
    num_beams = settings.get("generation.num_beams") or 1
    if top_p == 0:  # upstream's value for no limit
        settings.pop("generation.top_p", None)

    if num_beams > 1:
        reason = "Beam search does not sample."
    elif top_k == 1 or (top_k == 0 and top_p == 0):
        reason = f"With --top_k {top_k}, run.py was greedy and ignored this."
    else:
        settings.setdefault("generation.temperature", None if top_k is None else 1.0)
        return

    if top_k in (0, 1):
        settings.pop("generation.top_k", None)
    for name in ("temperature", "top_k", "top_p", "seed"):
        step.drop_setting(settings, f"generation.{name}", reason)
