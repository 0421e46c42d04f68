"""Composing presets gives what Hydra's public interface gives, and never a stale result."""

import shutil
from pathlib import Path

import hydra
import msgspec
import pytest
from omegaconf import OmegaConf

from pipeline.config import loading, locations, presets
from pipeline.config.compose import compose
from pipeline.config.keys import DEFAULTS, flatten, validate_setting
from pipeline.config.locations import PACKAGED_DIR
from tests.config.test_config import write

CHOICES = ["model=chatglm2", "parallel=tp2pp2", "dtype=bf16", "evaluate=full"]


def hydras_own(folder, overrides):
    with hydra.initialize_config_dir(str(Path(folder).absolute()), version_base=None):
        values = flatten(OmegaConf.to_container(hydra.compose("config", overrides), resolve=True))
    return DEFAULTS | {
        key: msgspec.to_builtins(validate_setting(key, value)) for key, value in values.items() if key in DEFAULTS
    }


@pytest.mark.parametrize("choices", [[], CHOICES])
def test_the_packaged_presets_give_what_hydras_public_interface_does(choices):
    assert compose(choices).values == hydras_own(PACKAGED_DIR / "conf", choices)


@pytest.mark.parametrize("choices", [[], ["+experiment=b"], ["+experiment=[a,c]", "site=far"], ["~site", "dtype=int8"]])
def test_so_does_a_project_of_the_users(choices):
    shutil.copytree(PACKAGED_DIR / "conf", "conf")
    root = Path("conf/config.yaml")
    root.write_text(root.read_text().replace("  - _self_", "  - _self_\n  - site: near\n  - optional local: none"))
    write("conf/site/near.yaml", "# @package launch\nthreads: 3")
    write("conf/site/far.yaml", "defaults: [near]\nwho: 1")
    write(
        "conf/experiment/a.yaml",
        "# @package _global_\nselect: {max: {kl: 1e-3}}\ngeneration: {seed: '${launch.threads}'}",
    )
    write(
        "conf/experiment/b.yaml", "# @package _global_\ndefaults: [a, {override /parallel: pp2}]\nselect: {max: {b: 2}}"
    )
    write("conf/experiment/c.yaml", "# @package _global_\nmodel: {shape: {rope: &r {a: 1}, again: {<<: *r, b: 2}}}")
    assert compose(choices).values == hydras_own("conf", choices)


def test_a_caller_that_is_a_hydra_app_keeps_its_own_config():
    write("app/config.yaml", "theirs: 1")
    write("conf/parallel/config.yaml", "tp: 3")
    with hydra.initialize_config_dir(str(Path("app").absolute()), version_base=None):
        assert compose(["parallel=config", "hydra.run.dir=x"]).settings.parallel.tp == 3
        assert hydra.compose("config") == {"theirs": 1}


@pytest.mark.parametrize("packaged", [True, False])
def test_an_edited_preset_is_read_again(packaged, monkeypatch):
    shutil.copytree(PACKAGED_DIR / "conf", "conf")
    if packaged:
        for module in (locations, presets, loading):
            monkeypatch.setattr(module, "PACKAGED_DIR", Path.cwd())
    for compute in ("float16", "float32"):  # of one length, in a file that the chosen preset only includes
        Path("conf/dtype/bfloat16.yaml").write_text(f"compute: {compute}")
        assert compose(["dtype=bf16"]).settings.dtype.compute == compute


def test_the_packaged_presets_are_composed_once_and_each_caller_gets_a_copy(monkeypatch):
    shape = compose(CHOICES).settings.model.shape
    expected = dict(shape)
    shape.clear()
    monkeypatch.setattr(presets.ConfigLoaderImpl, "compute_defaults_list", None)
    assert compose(CHOICES).settings.model.shape == expected != {}
