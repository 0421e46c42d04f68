"""Starts the ranks, sends them requests, watches them for failures, and ends them."""
