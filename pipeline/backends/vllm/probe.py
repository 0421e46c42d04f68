"""Writes what a vLLM installation has, as JSON, to the file that the first argument names.

vLLM's own interpreter runs this source, so it imports nothing of ours. `release.json` is its output for the official
package.
"""

import json
import re
import sys
from contextlib import suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

_CLASS_AND_BASES = re.compile(r"^class (\w+)\(([^)]*)\):", re.MULTILINE)


def describe_installation() -> dict[str, Any]:
    """Returns the fields of `installation.Installation`."""
    vllm = import_module("vllm")
    package = Path(str(vllm.__file__)).parent
    registry = vllm.ModelRegistry
    config_types = _names("vllm.transformers_utils.config", "_CONFIG_REGISTRY")
    if config_types:
        config_types += _names("transformers.models.auto.configuration_auto", "CONFIG_MAPPING_NAMES")
    return {
        "version": _full_version(vllm),
        "architectures": sorted(registry.get_supported_archs()),
        "without_pp": _architectures_without_pp(registry, package),
        "quantization_methods": sorted(_names("vllm.model_executor.layers.quantization", "QUANTIZATION_METHODS")),
        "model_types": sorted(set(config_types)),
        "flags": _serve_flags(package),
    }


def _full_version(vllm: Any) -> str:
    """Returns the version with the name of its build, as in 0.36.0+cpu. Only the metadata is sure to have that name."""
    with suppress(PackageNotFoundError):
        installed = version("vllm")
        if installed.partition("+")[0] == vllm.__version__.partition("+")[0]:
            return installed
    return str(vllm.__version__)


def _names(module: str, table: str) -> list[str]:
    """Returns the names in a module's table, or an empty list if this release keeps the table elsewhere."""
    try:
        return list(getattr(import_module(module), table))
    except (ImportError, AttributeError):
        return []


def _serve_flags(package: Path) -> list[str]:
    """Returns the long flags of `vllm serve` without their dashes, or an empty list if its parser cannot be made."""
    for file in package.glob("entrypoints/*/cli_args.py"):  # the module moves between releases
        with suppress(Exception):
            make_arg_parser = import_module(f"vllm.entrypoints.{file.parent.name}.cli_args").make_arg_parser
            parser = make_arg_parser(import_module("vllm.utils.argparse_utils").FlexibleArgumentParser())
            return sorted(flag.removeprefix("--") for flag in parser._option_string_actions if flag.startswith("--"))
    return []


def _architectures_without_pp(registry: Any, package: Path) -> list[str]:
    """Returns the architectures whose classes do not inherit `SupportsPP`, and so cannot be split by layers.

    The source is read, since importing every model takes minutes. An architecture in doubt is left out.
    """
    bases: dict[str, set[str]] = {}
    with_pp = {"SupportsPP"}
    for file in [*package.glob("model_executor/models/**/*.py"), *package.glob("models/**/*.py")]:
        source = file.read_text(encoding="utf-8")
        for name, listed in _CLASS_AND_BASES.findall(source):
            bases.setdefault(name, set()).update(re.findall(r"\w+", listed))
            if "supports_pp = True" in source:
                with_pp.add(name)

    while True:
        heirs = {name for name, its_bases in bases.items() if its_bases & with_pp}
        if heirs <= with_pp:
            break
        with_pp |= heirs

    lacking = bases.keys() - with_pp
    models = getattr(registry, "models", {})
    return sorted(name for name, model in models.items() if getattr(model, "class_name", None) in lacking)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(describe_installation(), indent=0) + "\n", encoding="utf-8")
