"""Hydra's part: the root config and one preset for each group, composed."""

import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config import synonyms
from pipeline.config.keys import flatten
from pipeline.config.locations import PACKAGED, Locations
from pipeline.errors import Refused
from pipeline.text import nearest


def check_preset(group: str, name: str, where: str, locations: Locations) -> None:
    known = locations.options(group)
    if name in known:
        return
    if "," in name:
        raise Refused(f"{group}={name}{where} gives several values. Add -m to run each of them.")
    meant = " or ".join(f"{group}={match}" for match in _meant_presets(group, name.lower(), known))
    fix = f" Did you mean {meant}?" if meant else ""
    if group == "model":
        fix += f" A hub id or a folder has a slash in it, as in model=./{name}."
    elif group == "parallel":
        fix += " Set any other layout with parallel.tp and parallel.pp."
    elif group == "hardware":
        fix += " Describe any other GPU with hardware.sm and hardware.memory_gib."
    elif group == "dtype" and any(scheme in name.lower() for scheme in ("fp8", "fp4", "awq")):
        fix = " FP8, AWQ and NVFP4 are not made here; backend=trtllm_torch runs a model that is published so."
    raise Refused(f"{group}={name}{where} is not a preset. There are {', '.join(known)}.{fix}")


def _meant_presets(group: str, name: str, known: Collection[str]) -> list[str]:
    """A name's beginning counts for more than its spelling: a100 is no slip for a10."""
    if synonym := synonyms.PRESETS.get(group, {}).get(name.replace("-", "_")):
        return [synonym]
    if name in known:
        return [name]
    begun = [each for each in known if name and each.startswith(name)]
    return begun or list(filter(None, [nearest(name, known)]))


def compose_presets(choices: Mapping[str, str], locations: Locations) -> dict[str, Any]:
    """The composed values by dotted key, with interpolations left as they are."""
    if locations.conf != [packaged := PACKAGED / "conf"]:
        # Never reused: the user's presets may include any file, or choose one by an environment variable.
        return _compose(choices, locations.conf)
    contents = frozenset((file, file.read_bytes()) for file in packaged.rglob("*.yaml"))
    return deepcopy(_compose_once(frozenset(choices.items()), packaged, contents))


@lru_cache(maxsize=256)
def _compose_once(choices: frozenset[tuple[str, str]], folder: Path, contents: Hashable) -> dict[str, Any]:
    """Hydra takes 0.2 s, which every point of a sweep would pay. `contents` makes an edited file a new key."""
    return _compose(dict(choices), [folder])


def _compose(choices: Mapping[str, str], folders: Sequence[Path]) -> dict[str, Any]:
    # The public hydra.compose() keeps its search path in a global, so it would clash with a caller that is a Hydra app.
    # tests/config/test_presets.py holds these private classes to its results.
    search_path = ConfigSearchPathImpl()
    search_path.append("hydra", "pkg://hydra.conf")
    for folder in folders:
        search_path.append("pipeline", f"file://{folder}")
    search_path.append("schema", "structured://")
    Plugins.instance()  # registers the file:// and pkg:// sources
    overrides = [f"{group}='{name}'" for group, name in choices.items()]
    try:
        with warnings.catch_warnings(action="ignore"):
            composed = ConfigLoaderImpl(search_path).load_configuration("config", overrides, RunMode.RUN)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        cause = " ".join(str(error.__context__ if not str(error) else error).split())
        raise Refused(f"The presets in {folders[0]} cannot be composed. Mend this: {cause}") from None
    tree: Any = OmegaConf.to_container(composed, resolve=False)
    del tree["hydra"]
    return flatten(tree)
