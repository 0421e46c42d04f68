"""Turns a Config into a Plan. Nothing here reads a weight or writes to the output folder. Start with planner.py."""
