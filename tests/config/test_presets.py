"""Composing presets gives what Hydra's public interface gives, and never a stale result."""

import shutil
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf

from pipeline.config import locations, presets
from pipeline.config.keys import flatten
from pipeline.config.locations import PACKAGED, Locations
from pipeline.config.presets import compose_presets

CHOICES = {"model": "chatglm2", "parallel": "tp2pp2", "dtype": "bf16", "evaluate": "full"}


def hydras_own(choices):
    overrides = [f"{group}={name}" for group, name in choices.items()]
    return flatten(OmegaConf.to_container(hydra.compose("config", overrides), resolve=False))


@pytest.mark.parametrize("choices", [{}, CHOICES])
def test_hydras_private_loader_gives_what_its_public_one_does(choices):
    with hydra.initialize_config_dir(str(PACKAGED / "conf"), version_base=None):
        expected = hydras_own(choices)
    assert compose_presets(choices, Locations()) == expected


def test_a_caller_that_is_a_hydra_app_keeps_its_own_config():
    for folder, text in (("app", "theirs: 1"), ("conf/parallel", "tp: 3")):
        Path(folder).mkdir(parents=True)
        Path(folder, "config.yaml").write_text(text)
    with hydra.initialize_config_dir(str(Path("app").absolute()), version_base=None):
        assert compose_presets({"parallel": "config"}, Locations())["parallel.tp"] == 3
        assert hydras_own({}) == {"theirs": 1}


@pytest.mark.parametrize("packaged", [True, False])
def test_an_edited_preset_is_read_again(packaged, monkeypatch):
    shutil.copytree(PACKAGED / "conf", "conf")
    if packaged:
        for module in (locations, presets):
            monkeypatch.setattr(module, "PACKAGED", Path.cwd())
    for compute in ("float16", "float32"):  # of one length, in a file that the chosen preset only includes
        Path("conf/dtype/bfloat16.yaml").write_text(f"compute: {compute}")
        assert compose_presets({"dtype": "bf16"}, Locations())["dtype.compute"] == compute


def test_the_packaged_presets_are_composed_once_and_each_caller_gets_a_copy(monkeypatch):
    compose_presets(CHOICES, Locations())["generation.stop"].append("changed")
    monkeypatch.setattr(presets, "ConfigLoaderImpl", None)
    assert compose_presets(CHOICES, Locations())["generation.stop"] == []
