"""Throughput through `pipeline serve` against offline, with many clients: `python -m benchmarks.server_load`."""

import argparse

from benchmarks.server_load import measure_server


def _print(name: str, figures: dict[str, float]) -> None:
    print(f"{name:20}" + "  ".join(f"{key}={value:,.2f}" for key, value in figures.items()), flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("overrides", nargs="*", help="such as model=mistral7b model.weights=random")
parser.add_argument("--clients", type=int, default=128)
parser.add_argument("--input-len", type=int, default=128)
parser.add_argument("--output-len", type=int, default=128)
parser.add_argument("--waves", type=int, default=2, help="requests that each client sends, one after another")
arguments = vars(parser.parse_args())
measure_server(arguments.pop("overrides"), _print, **arguments)
