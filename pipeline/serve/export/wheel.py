"""Writes a wheel of the code that is running. A build tool is not used, since it needs the network and a checkout."""

import base64
import hashlib
import tomllib
from collections.abc import Mapping
from email.parser import HeaderParser
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from packaging.requirements import Requirement

from pipeline.config.locations import PACKAGED_DIR

PACKAGE_NAME = "llm-engine-pipeline"
_CODE_DIR = Path(__file__).resolve().parents[2]
_IS_CHECKOUT = PACKAGED_DIR != _CODE_DIR  # conf/ and recipes/ are then beside the code, and not inside it
_WHEEL_INFO = f"Wheel-Version: 1.0\nGenerator: {PACKAGE_NAME}\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_ZIP_FILE_MODE = 0o100644 << 16  # a regular file that everyone can read


class PackageMetadata:
    """This package's metadata. In a checkout it comes from pyproject.toml, which may be newer than the install."""

    def __init__(self) -> None:
        pyproject = PACKAGED_DIR / "pyproject.toml"
        if _IS_CHECKOUT and pyproject.is_file():
            project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
            self.metadata = _format_metadata(project)
            self.entry_points = _format_entry_points(project)
        else:
            installed = distribution(PACKAGE_NAME)
            self.metadata = installed.read_text("METADATA") or ""
            self.entry_points = installed.read_text("entry_points.txt") or ""

        fields = HeaderParser().parsestr(self.metadata)
        self.version: str = fields["Version"]
        self.requires = [Requirement(line) for line in fields.get_all("Requires-Dist", [])]


def _format_metadata(project: Mapping[str, Any]) -> str:
    """Returns a wheel's METADATA file for the `project` table of pyproject.toml."""
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {project['name']}",
        f"Version: {project['version']}",
        f"Summary: {project['description']}",
        f"Requires-Python: {project['requires-python']}",
    ]
    lines += [f"Requires-Dist: {dependency}" for dependency in project["dependencies"]]
    for extra, dependencies in project["optional-dependencies"].items():
        lines.append(f"Provides-Extra: {extra}")
        lines += [f"Requires-Dist: {_with_extra_marker(dependency, extra)}" for dependency in dependencies]
    return "\n".join(lines) + "\n"


def _with_extra_marker(dependency: str, extra: str) -> str:
    """Returns the dependency with a marker that limits it to an extra, in addition to any marker of its own."""
    requirement = Requirement(dependency)
    marker = f"extra == '{extra}'"
    if requirement.marker:
        marker = f"({requirement.marker}) and {marker}"
    requirement.marker = None
    return f"{requirement}; {marker}"


def _format_entry_points(project: Mapping[str, Any]) -> str:
    """Returns a wheel's entry_points.txt for the `project` table of pyproject.toml."""
    scripts = "".join(f"{name} = {target}\n" for name, target in project["scripts"].items())
    return f"[console_scripts]\n{scripts}"


def write_wheel(package: PackageMetadata, folder: Path) -> str:
    """Writes the wheel, and returns its file name. The same code gives the same bytes, so Docker reuses its layer."""
    stem = f"{PACKAGE_NAME.replace('-', '_')}-{package.version}"
    dist_info = f"{stem}.dist-info"
    files = _read_package_files()
    files[f"{dist_info}/METADATA"] = package.metadata.encode()
    files[f"{dist_info}/WHEEL"] = _WHEEL_INFO.encode()
    files[f"{dist_info}/entry_points.txt"] = package.entry_points.encode()

    record_name = f"{dist_info}/RECORD"
    record_rows = [f'"{name}",sha256={_record_digest(data)},{len(data)}\n' for name, data in files.items()]
    files[record_name] = "".join([*record_rows, f"{record_name},,\n"]).encode()

    path = folder / f"{stem}-py3-none-any.whl"
    with ZipFile(path, "w") as wheel:
        for name, data in files.items():
            entry = ZipInfo(name)  # dated 1980, the default, so that the bytes do not depend on the files' times
            entry.external_attr = _ZIP_FILE_MODE
            wheel.writestr(entry, data, ZIP_DEFLATED, compresslevel=1)
    return path.name


def _read_package_files() -> dict[str, bytes]:
    """Returns the package's code and presets, by their path in the wheel. Hidden files and bytecode are left out."""
    source_dirs = {"": _CODE_DIR}  # the folders to pack, by their path inside the package
    if _IS_CHECKOUT:
        source_dirs |= {name: PACKAGED_DIR / name for name in ("conf", "recipes")}

    files = {}
    for subfolder, source_dir in source_dirs.items():
        for file in sorted(source_dir.rglob("*")):
            wheel_path = Path(_CODE_DIR.name, subfolder, file.relative_to(source_dir))
            is_excluded = any(part.startswith(".") or part == "__pycache__" for part in wheel_path.parts)
            if file.is_file() and not is_excluded:
                files[wheel_path.as_posix()] = file.read_bytes()
    return files


def _record_digest(data: bytes) -> str:
    """Returns a file's SHA-256 in the encoding that a wheel's RECORD uses."""
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
