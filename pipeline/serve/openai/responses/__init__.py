"""`POST /v1/responses`, without stored state: a client sends the whole conversation each time."""
