"""Finds the `vllm` program, which may live in an environment of its own."""

import shlex

from pipeline.config.schema import Settings


def vllm_command(settings: Settings) -> list[str]:
    """Returns the words that run vLLM's command line, before `serve`."""
    return shlex.split(settings.backend.command)
