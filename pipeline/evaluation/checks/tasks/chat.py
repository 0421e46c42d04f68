"""Decides which tasks go through the chat template, and what their scores then depend on."""

from collections.abc import Mapping, Sequence
from typing import Literal

from pipeline.errors import Refused
from pipeline.evaluation.check import CheckPlanContext
from pipeline.evaluation.checks.tasks.members import GENERATE, ROLLING, TaskKind
from pipeline.store.digests import digest_of

TASK_CHAT_KEY = "evaluate.task_chat"
_SYSTEM_PROMPT = "system prompt"
_TEMPLATE_ARGS = "template arguments"
_DATE = "prompts.date"

TaskChat = Literal["auto"] | bool


def uses_template(task_chat: TaskChat, output_type: str) -> bool:
    """Returns whether a task of this kind goes through the chat template. A rolling one has no prompt to format."""
    if task_chat == "auto":
        return output_type == GENERATE
    return task_chat and output_type != ROLLING


def requested_task_chat(planning: CheckPlanContext) -> TaskChat:
    """Returns `evaluate.task_chat`, with False for `auto` if the run uses no chat template.

    Raises Refused if it is true, and the tokenizer has no template.
    """
    task_chat = planning.settings.task_chat
    tokenizer = planning.model.tokenizer
    if task_chat is True and tokenizer and not tokenizer.has_chat:
        cause = "cannot be used: the tokenizer has no chat template"
        raise Refused(planning.config.problem(TASK_CHAT_KEY, cause, {TASK_CHAT_KEY: False}))

    run_uses_template = tokenizer and tokenizer.has_chat and planning.config.settings.prompts.chat is not False
    if task_chat == "auto" and not run_uses_template:
        return False
    return task_chat


def simplest_task_chat(task_chat: TaskChat, tasks: Sequence[TaskKind]) -> TaskChat:
    """Returns the first of False, `auto` and True that formats the same tasks, so that equal runs record the same."""
    formatted = [task for task in tasks if uses_template(task_chat, task.output_type)]
    if not formatted:
        return False
    if all(task.output_type == GENERATE for task in formatted):
        return "auto"
    return True


def chat_conditions(planning: CheckPlanContext, task_chat: TaskChat) -> dict[str, str]:
    """Returns the conditions that record whether tasks use the chat template, and what the template is given."""
    conditions = {TASK_CHAT_KEY: str(task_chat).lower()}
    if not task_chat:
        return conditions

    # These two are digests, as a plan is shared without its prompts.
    prompts = planning.config.settings.prompts
    if prompts.system:
        conditions[_SYSTEM_PROMPT] = digest_of(prompts.system)
    if prompts.template_args:
        conditions[_TEMPLATE_ARGS] = digest_of(prompts.template_args)
    if planning.date:
        conditions[_DATE] = planning.date
    return conditions


def without_template(conditions: Mapping[str, str]) -> dict[str, str]:
    """Returns the conditions that the same tasks would have under `evaluate.task_chat=false`."""
    kept = {name: value for name, value in conditions.items() if name not in (_SYSTEM_PROMPT, _TEMPLATE_ARGS, _DATE)}
    return kept | {TASK_CHAT_KEY: "false"}
