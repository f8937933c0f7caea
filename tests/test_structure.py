"""Rules about the shape of the source that neither ruff, mypy nor import-linter checks."""

import ast
import collections
import re
import typing
from pathlib import Path

import pytest

from accounting import SamplingMethod
from trainer.config import PrivacyMethod

ROOT = Path(__file__).parents[1]
PACKAGES = ("accounting", "pipelines", "trainer", "usertune")
MODULES = sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
FOLDERS = sorted({path.parent for path in MODULES})
METHOD_NAMES = {method.value for method in SamplingMethod}


def tree_of(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def test_no_folder_has_more_than_sixteen_modules():
    counts = collections.Counter(path.parent for path in MODULES if path.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def test_the_architecture_page_maps_every_folder_and_names_only_files_that_exist():
    page = (ROOT / "docs" / "reference" / "architecture.md").read_text(encoding="utf-8")
    assert [folder for folder in FOLDERS if f"`{folder.relative_to(ROOT)}/`" not in page] == []
    named = re.findall(rf"`((?:{'|'.join(PACKAGES)}|tests)/[\w/.]*)`", page)
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_no_two_public_classes_share_a_name():
    homes = collections.defaultdict(list)
    for path in MODULES:
        for node in tree_of(path).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def comparisons_with_a_method(tree):
    """The lines that test for one sampling method, and so send every other down the same branch."""

    def names_a_method(node):
        is_name = isinstance(node, ast.Constant) and node.value in METHOD_NAMES
        return is_name or (isinstance(node, ast.Attribute) and node.attr in SamplingMethod.__members__)

    def operands(comparison):
        for side in (comparison.left, *comparison.comparators):
            yield from side.elts if isinstance(side, ast.Tuple | ast.List | ast.Set) else [side]

    comparisons = (node for node in ast.walk(tree) if isinstance(node, ast.Compare))
    return [node.lineno for node in comparisons if any(map(names_a_method, operands(node)))]


@pytest.mark.parametrize("code", ["m == 'uls'", "'els' != m", "m in ('els', 'x')", "m is SamplingMethod.ULS"])
def test_a_comparison_with_a_method_is_recognised(code):
    assert comparisons_with_a_method(ast.parse(code)) == [1]


def test_no_code_compares_a_sampling_method_by_name():
    found = {path: comparisons_with_a_method(tree_of(path)) for path in MODULES}
    assert {path: lines for path, lines in found.items() if lines} == {}


def test_a_config_can_name_exactly_the_sampling_methods_or_none():
    assert set(typing.get_args(PrivacyMethod)) == METHOD_NAMES | {"none"}
