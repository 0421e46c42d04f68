"""The time that a step spends between GPUs: on the link within a host, and on the network between hosts."""

import math
from typing import NamedTuple

from pipeline.spec.step_profile import GpuKernels

# No published figure spans hosts, so these two are judgements.
_NETWORK_LATENCY_S = 20e-6  # what each doubling of the hosts adds to a collective, and what one message takes
_NETWORK_SHARE = 0.8  # the share of the network's bandwidth that NCCL reaches


class Network(NamedTuple):
    """The network between hosts."""

    linked_ranks: float  # how many consecutive ranks reach each other without the network
    rate: float  # one GPU's bytes a second, in one direction


ONE_HOST = Network(math.inf, math.inf)


class Links(NamedTuple):
    """The links between a deployment's GPUs."""

    rate: float  # the bytes a second that a collective reaches within a host
    network: Network
    kernels: GpuKernels

    def all_reduce_s(self, message_bytes: float, ranks: int) -> float:
        """Returns the seconds of an all-reduce. Ranks reduce within their host, then each sends its share across."""
        local_ranks = min(ranks, self.network.linked_ranks)
        seconds = _ring_s(message_bytes, local_ranks, self.rate, self.kernels.all_reduce_s)
        if ranks > local_ranks:
            num_hosts = math.ceil(ranks / local_ranks)
            network_rate = _NETWORK_SHARE * self.network.rate
            seconds += _ring_s(message_bytes / local_ranks, num_hosts, network_rate, _NETWORK_LATENCY_S)
        return seconds

    def between_stages_s(self, hidden_bytes: float, tp: int, pp: int) -> float:
        """Returns the seconds to pass the hidden states to the stages on other hosts. Each rank sends its share."""
        crossings = min(pp, math.ceil(tp * pp / self.network.linked_ranks)) - 1
        if crossings < 1:
            return 0.0
        return crossings * (_NETWORK_LATENCY_S + hidden_bytes / tp / (_NETWORK_SHARE * self.network.rate))


def _ring_s(message_bytes: float, members: float, rate: float, latency_s: float) -> float:
    """Returns the seconds of an all-reduce among members that are all joined at this rate."""
    return latency_s * math.log2(members) + 2 * (members - 1) / members * message_bytes / rate
