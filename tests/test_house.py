import ast

import pytest

from tests.support.runs import ROOT


def imported_packages(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield (node.module or "").partition(".")[0]


@pytest.mark.parametrize(("package", "above"), [("data_pipelines", {"grounding", "vlp"}), ("grounding", {"vlp"})])
def test_imports_run_one_way(package, above):
    assert not above & set(imported_packages(package))


def test_launch_holds_no_python():
    assert list((ROOT / "launch").rglob("*.py")) == []
