import functools
import shutil
from typing import NamedTuple

import pytest

from shared_vars import __main__ as command_line
from tests.merging.emulation import xla  # noqa: F401


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Maps a function of `exports` to its model's directory, which tests must not change."""

    @functools.cache
    def directory(export):
        path = tmp_path_factory.mktemp("exports") / export.__name__
        export(str(path))
        return path

    return directory


@pytest.fixture
def copied(exported, tmp_path):
    """As `exported`, but a copy that the test may change."""
    return lambda export, name="src": shutil.copytree(exported(export), tmp_path / name)


@pytest.fixture
def cli(capsys):
    """Runs `shared-vars` in this process."""

    def run(*args):
        capsys.readouterr()
        status = command_line.main(command_line.parse_flags(["shared-vars", *map(str, args)]))
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def merged(cli, tmp_path):
    """Runs a merge that must succeed. Returns its destination and what it printed."""

    def run(source, *flags, name="dst"):
        result = cli("merge", source, tmp_path / name, *flags)
        assert result.status == 0, result.err
        return tmp_path / name, result.out

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must fail with one line, and returns that line."""

    def run(*args):
        result = cli(*args)
        assert (result.status, result.out) == (1, "")
        (line,) = [x for x in result.err.splitlines() if x.startswith("shared-vars: ")]
        assert result.err.endswith(line + "\n")
        assert "Traceback" not in result.err
        return line

    return run
