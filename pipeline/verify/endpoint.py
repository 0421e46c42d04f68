"""Finds the endpoint and the model that are to be verified."""

from pipeline.client import Card

__all__ = ["Card"]
