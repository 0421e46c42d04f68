"""A wheel of the very code that is running. A build tool needs the network, and a checkout."""

import base64
import hashlib
import tomllib
from collections.abc import Iterator
from email.parser import HeaderParser
from importlib.metadata import distribution
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from packaging.requirements import Requirement

from pipeline.config.locations import PACKAGED_DIR

PACKAGE = "llm-engine-pipeline"
_CODE = Path(__file__).resolve().parents[2]
_WHEEL = f"Wheel-Version: 1.0\nGenerator: {PACKAGE}\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


class Project:
    """This package's metadata. A checkout's comes from pyproject.toml, which may be newer than its editable install."""

    def __init__(self) -> None:
        if PACKAGED_DIR != _CODE and (declared := PACKAGED_DIR / "pyproject.toml").is_file():
            self.metadata, self.entry_points = _from_source(declared)
        else:
            installed = distribution(PACKAGE)
            self.metadata = installed.read_text("METADATA") or ""
            self.entry_points = installed.read_text("entry_points.txt") or ""
        fields = HeaderParser().parsestr(self.metadata)
        self.version: str = fields["Version"]
        self.requires = [Requirement(line) for line in fields.get_all("Requires-Dist", [])]


def _from_source(file: Path) -> tuple[str, str]:
    project = tomllib.loads(file.read_text(encoding="utf-8"))["project"]
    lines = ["Metadata-Version: 2.1", f"Name: {project['name']}", f"Version: {project['version']}"]
    lines += [f"Summary: {project['description']}", f"Requires-Python: {project['requires-python']}"]
    lines += [f"Requires-Dist: {each}" for each in project["dependencies"]]
    for extra, wanted in project["optional-dependencies"].items():
        lines.append(f"Provides-Extra: {extra}")
        for each in map(Requirement, wanted):
            condition, each.marker = f"({each.marker}) and " * bool(each.marker), None
            lines.append(f"Requires-Dist: {each}; {condition}extra == '{extra}'")
    scripts = "".join(f"{name} = {target}\n" for name, target in project["scripts"].items())
    return "\n".join(lines) + "\n", f"[console_scripts]\n{scripts}"


def write_wheel(project: Project, folder: Path) -> str:
    """Returns its name. The same code gives the same bytes, so an image's layer of packages stays cached."""
    stem = f"{PACKAGE.replace('-', '_')}-{project.version}"
    about = {"METADATA": project.metadata, "WHEEL": _WHEEL, "entry_points.txt": project.entry_points}
    files = dict(_contents()) | {f"{stem}.dist-info/{name}": text.encode() for name, text in about.items()}
    rows = [f'"{name}",sha256={_digest(data)},{len(data)}\n' for name, data in files.items()]
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    with ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, data in files.items():
            entry = ZipInfo(name)  # dated 1980
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, ZIP_DEFLATED, compresslevel=1)
    return path.name


def _contents() -> Iterator[tuple[str, bytes]]:
    roots = {"": _CODE} | ({} if PACKAGED_DIR == _CODE else {name: PACKAGED_DIR / name for name in ("conf", "recipes")})
    for place, root in roots.items():
        for file in sorted(root.rglob("*")):
            inside = Path(_CODE.name, place, file.relative_to(root))
            if not any(part.startswith(".") or part == "__pycache__" for part in inside.parts) and file.is_file():
                yield inside.as_posix(), file.read_bytes()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
