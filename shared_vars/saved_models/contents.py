"""Chooses the files of a SavedModel that its copy gets."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from shared_vars.saved_models import locating, reading

FINGERPRINT = "fingerprint.pb"


@dataclasses.dataclass
class Contents:
    """What lies in a model's directory, apart from its graph and its fingerprint.

    Attributes:
        copied: Files and directories, relative to the model's, each after its parent.
        left_out: The other paths, each with the reason.
    """

    copied: list[Path] = dataclasses.field(default_factory=list)
    left_out: dict[Path, str] = dataclasses.field(default_factory=dict)


def of(source: reading.SourceModel) -> Contents:
    """Follows a link out of the model's directory only to its variables and its named assets."""
    top, contents = Path(source.directory), Contents()
    used = {*reading.variable_files(source), *reading.asset_files(source)}
    hold_used = {parent for path in used for parent in path.parents}
    written_anew = {Path(os.path.basename(source.file)), Path(FINGERPRINT)}

    def walk(directory: Path, roots: list[Path], above: list[Path]) -> None:
        """Whatever lies under one of `roots` belongs to the model."""
        real_directory = _real(top / directory)
        if real_directory in above:
            raise OSError(f"the link {top / directory} leads to a directory that holds it")
        for name in sorted(os.listdir(top / directory)):
            path = directory / name
            if path in written_anew:
                continue
            real = _real(top / path)
            belongs = path in used or any(map(real.is_relative_to, roots))
            if str(path) in locating.GRAPH_FILES:
                contents.left_out[path] = "it is a second graph file, which TensorFlow would ignore"
            elif not (belongs or (path in hold_used and real.is_dir())):
                contents.left_out[path] = "it is behind a link out of the model, and is not used"
            elif real.is_file():
                contents.copied.append(path)
            elif real.is_dir():
                contents.copied.append(path)
                walk(path, [*roots, real] if path in used else roots, [*above, real_directory])
            else:
                contents.left_out[path] = "it is a broken link, a pipe, a socket or a device"

    walk(Path(), [_real(top)], [])
    return contents


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a link that leads to itself.
