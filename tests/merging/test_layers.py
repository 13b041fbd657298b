"""Which packages may import which."""

import ast
import pathlib

import pytest

import shared_vars

pytestmark = pytest.mark.quick


def imports(package):
    """The full names of all that a package's modules import from shared_vars."""
    names = set()
    for file in (pathlib.Path(shared_vars.__file__).parent / package).glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names.update(prefix + alias.name for alias in node.names)
    return {name.removeprefix("shared_vars.") for name in names if name.startswith("shared_vars")}


def test_the_rewrite_imports_no_runtime_code():
    outside = {name for name in imports("rewrite") if not name.startswith("rewrite.")}
    assert {x for x in outside if not x.startswith("_tf.protos.")} == {"_tf.kernels", "reports"}


@pytest.mark.parametrize("package", ["functions", "saved_models"])
def test_others_import_only_what_the_rewrite_exports(package):
    from shared_vars import rewrite

    used = {x.removeprefix("rewrite.") for x in imports(package) if x.startswith("rewrite.")}
    assert used
    assert used <= set(rewrite.__all__)
