"""Times each command, Python function and HTTP route, on a small input and on one 100 times larger."""
