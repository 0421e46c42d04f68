"""Checks a server's clients, and gives their requests the defaults that a run was evaluated with.

A copy of this package runs inside vLLM, under another name. So it imports only the standard library and, by relative
imports, itself.
"""
