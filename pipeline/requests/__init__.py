"""Prompts and generation settings: read, encoded and validated alike for a run, `load` and both servers."""
