"""Reads, encodes and validates prompts and generation settings, in the same way for a run, `load` and both servers."""
