"""Serves an engine through an OpenAI-compatible API or Triton, and exports it for another machine."""
