"""Where presets and recipes are looked for. The user's folders come first, so their files shadow the packaged ones."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pipeline.config.schema import GROUPS
from pipeline.errors import Refused

_PACKAGE_DIR = Path(__file__).resolve().parents[1]
# A wheel has conf/ and recipes/ inside the package; a checkout has them beside it.
PACKAGED_DIR = _PACKAGE_DIR if (_PACKAGE_DIR / "conf").is_dir() else _PACKAGE_DIR.parent
SAMPLE_PROMPTS = PACKAGED_DIR / "conf" / "sample_prompts.txt"


class Locations:
    """The folders of presets (`conf`) and of recipes (`recipes`), each list in order of priority.

    The constructor raises Refused if one of `config_dirs` does not exist.
    """

    def __init__(self, config_dirs: Sequence[str] = ()) -> None:
        given = [Path(folder).expanduser().resolve() for folder in config_dirs]
        missing = [folder for folder in given if not folder.is_dir()]
        if missing:
            raise Refused(*(f"The config folder {folder} does not exist. Check the path." for folder in missing))

        self.conf = _existing_folders([*given, Path.cwd() / "conf", PACKAGED_DIR / "conf"])
        near_given = [parent / "recipes" for folder in given for parent in (folder, folder.parent)]
        self.recipes = _existing_folders([*near_given, Path.cwd() / "recipes", PACKAGED_DIR / "recipes"])

    def find_configs(self, name: str) -> list[Path]:
        """Returns every config file of this name, in order of priority."""
        candidates = [folder / f"{name.removesuffix('.yaml')}.yaml" for folder in self.conf]
        return [file for file in candidates if file.is_file()]

    def user_groups(self) -> list[str]:
        """Returns the names of the config groups that the user added."""
        names = {file.parent.name for folder in self.conf for file in folder.glob("*/*.yaml")}
        return sorted(names - {*GROUPS, "hydra", "recipes"})

    def options(self, group: str) -> dict[str, Path]:
        """Returns the files of a group's presets by name, in sorted order. The group "recipe" has the recipes."""
        if group == "recipe":
            files = [file for folder in self.recipes for file in sorted(folder.glob("*.y*ml"))]
        else:
            files = [file for folder in self.conf for file in (folder / group).glob("*.yaml")]
        by_name = {file.stem: file for file in reversed(files)}  # reversed, so that the first folder wins
        return dict(sorted(by_name.items()))


def _existing_folders(folders: Iterable[Path]) -> list[Path]:
    """Returns the folders that exist, resolved and without repeats, in their order."""
    return list(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))
