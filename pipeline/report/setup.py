"""Describes what a run or a plan is of, and what it runs on: its model, its machine and what that costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.config.keys import validate_setting
from pipeline.config.schema import PRICE_KEY, HardwareSettings
from pipeline.forecast.prices import device_price
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.plan import Plan
from pipeline.text import pluralize

HOURS_PER_MONTH = 730


@dataclass(frozen=True)
class RunSetup:
    """A run's model and devices, in words that hold no path of this machine."""

    model: str
    gpu: str | None  # such as "H100"; None for a CPU
    num_devices: int  # GPUs, or the hosts of a CPU plan
    cpu: str = ""  # the host's processor and cores, once the run has recorded them
    cost_per_hour: float | None = None  # of all the devices
    precision: str = ""  # the type of the weights, such as "float32"

    @property
    def devices(self) -> str:
        """Returns the number and kind of the devices, such as "2 H100s"."""
        if not self.gpu:
            return pluralize(self.num_devices, "CPU host")
        if self.gpu[-1].isdigit() or self.gpu == "GPU":
            return pluralize(self.num_devices, self.gpu)
        return pluralize(self.num_devices, f"{self.gpu} GPU")  # "L40Ss" would be hard to read


def setup_of(plan: Plan, host: Mapping[str, Any] | None = None) -> RunSetup:
    """Returns the setup of a plan. `host` is the `hardware` of its result, if it has run."""
    prices = validate_setting(PRICE_KEY, plan.settings.get(PRICE_KEY))
    price = device_price(plan.device, HardwareSettings(price_per_hour=prices))
    num_devices = count_plan_devices(plan)
    return RunSetup(
        model=_describe_model(plan),
        gpu=_gpu_title(plan.device.name) if plan.device.is_gpu else None,
        num_devices=num_devices,
        cpu=_describe_cpu(host or {}),
        cost_per_hour=price * num_devices if price else None,
        precision=plan.engine.precision,
    )


def count_plan_devices(plan: Plan) -> int:
    """Returns how many devices a plan takes. A rank has a GPU to itself, but the ranks on a host share its CPU."""
    ranks_per_device = 1 if plan.device.sm else plan.launch.ranks_per_host
    return math.ceil(plan.total_ranks / ranks_per_device)


def format_cost(cost: float) -> str:
    """Returns an amount of money with no currency, such as "6", "7.20" or "4,380"."""
    if cost < 0.1:
        return f"{cost:.2g}"
    if cost >= 100:
        return f"{cost:,.0f}"
    return f"{cost:.2f}".removesuffix(".00")


def _describe_model(plan: Plan) -> str:
    source = plan.source
    text = source.model_title
    if source.adapter_title:
        text += f" with the adapter {source.adapter_title}"
    if plan.engine.checkpoint.weights == RANDOM_WEIGHTS:
        text += " (random weights)"
    return text


def _gpu_title(name: str) -> str:
    """Returns a preset's name as its maker writes it, such as "A100 80GB". A driver's name is left as it is."""
    return name.replace("_", " ").upper() if name.islower() else name


def _describe_cpu(host: Mapping[str, Any]) -> str:
    parts = []
    if host.get("cpu"):
        parts.append(str(host["cpu"]))
    if host.get("cores"):
        parts.append(pluralize(host["cores"], "core"))
    return ", ".join(parts)
