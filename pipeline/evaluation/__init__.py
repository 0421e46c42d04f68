"""Measures an engine's accuracy and speed, and judges the figures against thresholds and a baseline."""
