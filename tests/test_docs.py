"""Every example in the docs and docstrings runs, and every link leads somewhere."""

import ast
import doctest
import importlib
import pkgutil
import re

import pytest
import tensorflow as tf

import shared_vars
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # AutoGraph reads a function's source from its file.
    script.write_text("\n".join(blocks(page)))
    namespace = {"__name__": "page"}
    exec(compile(script.read_text(), str(script), "exec"), namespace)
    assert namespace["shared_vars"] is shared_vars


@pytest.mark.quick
@every_page
def test_links(page):
    prose = "".join(page.read_text().split("```")[::2])
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_covers_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in shared_vars.__all__ if f"`{name}" not in reference] == []


def test_type_checkers_see_every_public_name():
    source = ast.parse((ROOT / "shared_vars" / "__init__.py").read_text())
    declared = {node.asname for node in ast.walk(source) if isinstance(node, ast.alias)} - {None}
    assert declared == {*shared_vars.__all__, "callbacks", "sonnet"}
    assert set(shared_vars.__all__) <= set(dir(shared_vars))


@pytest.mark.filterwarnings("ignore:TensorFlow found no GPU")
def test_docstring_examples():
    results = [
        doctest.testmod(
            importlib.import_module(module.name), extraglobs={"tf": tf, "shared_vars": shared_vars}
        )
        for module in pkgutil.walk_packages(shared_vars.__path__, "shared_vars.")
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20
