"""Which packages may import which."""

import ast
import pathlib

import pytest

import shared_vars

pytestmark = pytest.mark.quick
# Each may import only those after it.
ORDER = [
    *("strategies", "checks", "keras_steps", "replica_steps", "optimizers", "input"),
    *("saved_models", "workers", "partition", "functions", "variables", "settings", "rewrite"),
    *("collectives", "sharing", "reports", "_tf"),
]


def imports(package):
    """The full names of all that a package's modules import from shared_vars."""
    names = set()
    for file in (pathlib.Path(shared_vars.__file__).parent / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names.update(prefix + alias.name for alias in node.names)
    return {name.removeprefix("shared_vars.") for name in names if name.startswith("shared_vars")}


@pytest.mark.parametrize("package", [x for x in ORDER if x != "settings"])
def test_imports_go_downwards_only(package):
    used = {name.partition(".")[0] for name in imports(package)}
    assert used - set(ORDER[ORDER.index(package) :]) == set()


def test_the_rewrite_imports_no_runtime_code():
    outside = {name for name in imports("rewrite") if not name.startswith("rewrite.")}
    assert {x for x in outside if not x.startswith("_tf.protos.")} == {
        "_tf.kernels",
        "reports.tables",
    }


@pytest.mark.parametrize("package", ["functions", "saved_models"])
def test_others_import_only_what_the_rewrite_exports(package):
    from shared_vars import rewrite

    used = {x.removeprefix("rewrite.") for x in imports(package) if x.startswith("rewrite.")}
    assert used
    assert used <= set(rewrite.__all__)
