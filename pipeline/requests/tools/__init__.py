"""Handles tool calls and reasoning in each model's own format: in the prompt, in a grammar and in the output."""
