"""Several nodes. As in vLLM, node 0 serves only once every other has called it with the same engine."""

import json
import os
import socket
import sys
import time
from pathlib import Path

_OWN_FLAGS = ("node_rank", "headless", "host", "port", "api_server_count", "model", "model_tag", "tokenizer")


def _check(arguments):
    degrees = (arguments.tensor_parallel_size, arguments.pipeline_parallel_size, arguments.data_parallel_size)
    tp, pp, dp = (degree or 1 for degree in degrees)
    if tp * pp * dp % arguments.nnodes:
        raise ValueError(f"`--nnodes {arguments.nnodes}` must evenly divide the total world size")
    if bool(arguments.headless) != bool(arguments.node_rank):
        raise ValueError("every node but the first must be headless")
    if arguments.headless and arguments.api_server_count:
        raise ValueError("--api-server-count cannot be used with --headless")
    if not (Path(arguments.model) / "config.json").exists():
        raise ValueError(f"Invalid repository ID or local directory specified: '{arguments.model}'")


def _engine(arguments):
    return json.dumps({name: value for name, value in vars(arguments).items() if name not in _OWN_FLAGS}) + "\n"


def lead(arguments):
    """Returns the connections of the other nodes, which end when these close."""
    _check(arguments)
    connections = []
    with socket.create_server((arguments.master_addr, arguments.master_port)) as listener:
        while len(connections) < arguments.nnodes - 1:
            connection, _ = listener.accept()
            if connection.makefile().readline() != _engine(arguments):
                raise RuntimeError("Configuration mismatch detected for engine")
            connections.append(connection)
    return connections


def follow(arguments):
    """Calls node 0 from VLLM_HOST_IP, and exits when node 0 does."""
    _check(arguments)
    master = (arguments.master_addr, arguments.master_port)
    source = (os.environ.get("VLLM_HOST_IP", ""), 0)
    while True:
        try:
            connection = socket.create_connection(master, source_address=source)
            break
        except ConnectionRefusedError:
            time.sleep(0.05)
    connection.sendall(_engine(arguments).encode())
    connection.recv(1)
    sys.exit("RuntimeError: Connection closed by peer")
