"""Where presets and recipes are looked for. The user's come first, so they shadow the packaged ones."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pipeline.config.schema import GROUPS
from pipeline.errors import Refused

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has conf/ and recipes/ inside the package; a checkout has them beside it.
PACKAGED = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
SAMPLE_PROMPTS = PACKAGED / "conf" / "sample_prompts.txt"


class Locations:
    def __init__(self, config_dirs: Sequence[str] = ()) -> None:
        given = [Path(folder).expanduser().resolve() for folder in config_dirs]
        if missing := [folder for folder in given if not folder.is_dir()]:
            raise Refused(*(f"The config folder {folder} does not exist. Check the path." for folder in missing))
        self.conf = _existing([*given, Path.cwd() / "conf", PACKAGED / "conf"])
        near_given = [place / "recipes" for folder in given for place in (folder, folder.parent)]
        self.recipes = _existing([*near_given, Path.cwd() / "recipes", PACKAGED / "recipes"])

    def files(self, name: str) -> list[Path]:
        """Each config of this name, the one that counts first."""
        return [file for folder in self.conf if (file := folder / f"{name.removesuffix('.yaml')}.yaml").is_file()]

    def own_groups(self) -> list[str]:
        names = {file.parent.name for folder in self.conf for file in folder.glob("*/*.yaml")}
        return sorted(names - {*GROUPS, "hydra", "recipes"})

    def options(self, group: str) -> dict[str, Path]:
        """The presets of a group, or the recipes, by name."""
        if group == "recipe":
            files = [file for folder in self.recipes for file in sorted(folder.glob("*.y*ml"))]
        else:
            files = [file for folder in self.conf for file in (folder / group).glob("*.yaml")]
        return dict(sorted({file.stem: file for file in reversed(files)}.items()))


def _existing(folders: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))
