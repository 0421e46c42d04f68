"""Looks up a device's price in `hardware.price_per_hour`, which is one number or a mapping by the device's name."""

from pipeline.config.schema import PRICE_KEY, HardwareSettings
from pipeline.errors import closest_match
from pipeline.forecast.gpu import gpu_presets, matching_preset
from pipeline.spec.hardware import CPU, Device


def device_price(device: Device, hardware: HardwareSettings) -> float | None:
    """Returns what one GPU, or one host of a CPU plan, costs an hour, or None if it has no price."""
    prices = hardware.price_per_hour
    if not isinstance(prices, dict):
        return prices
    by_name = {name.lower(): price for name, price in prices.items()}
    return by_name.get(device.name.lower()) or by_name.get(_price_name(device))


def price_notes(device: Device, hardware: HardwareSettings) -> list[str]:
    """Returns a note for each name in a mapping of prices that looks mistyped, and one if the device has no price."""
    prices = hardware.price_per_hour
    if not isinstance(prices, dict):
        return []

    name = _price_name(device)
    is_priced = device_price(device, hardware) is not None
    known = {CPU, name, device.name.lower(), *(preset.name for preset in gpu_presets())}
    notes = []
    for given in prices:
        if given.lower() in known:
            continue
        meant = closest_match(given, sorted(known))
        if meant:
            notes.append(f"{PRICE_KEY} names {given}, which is no packaged GPU. Did you mean {meant}?")
        elif not is_priced:  # otherwise it may well be one of the user's own presets
            notes.append(f"{PRICE_KEY} names {given}, which is no packaged GPU.")
    if not is_priced:
        notes.append(f"{PRICE_KEY} has no price for {name}, so its cost is not shown.")
    return notes


def _price_name(device: Device) -> str:
    """Returns the device's name in a mapping of prices. A GPU that was found here goes by its preset's name."""
    preset = matching_preset(device)
    return preset.name if preset else device.name.lower()
