"""setup.py declares what the source imports, and pins what decides a dataset's bytes."""

import ast
import functools
import importlib.metadata
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
OWN_PACKAGES = ("accounting", "pipelines", "trainer", "usertune")
# Many distributions share the namespace `google`, so their metadata does not tell which one supplies a module.
GOOGLE_MODULES = {
    "google.api_core": ["google-api-core"],
    "google.auth": ["google-auth"],
    "google.protobuf": ["protobuf"],
}
# Besides those in requirements/no-deps.txt. The tfds source asks for it when it meets such a file.
OPTIONAL_MODULES = {"array_record"}

# Every package that pipelines/ imports is in one of these two. setup.py says what each of the first decides.
DECIDE_BYTES = {
    *("openpyxl", "publicsuffixlist", "pyarrow", "python-dateutil"),
    *("rensa", "selectolax", "sentencex", "tokenizers"),
}
DO_NOT_DECIDE_BYTES = {
    # They run jobs, reach files and show progress.
    *("apache-beam", "gcsfs", "google-api-core", "google-auth", "grpcio", "huggingface-hub", "packaging"),
    *("tqdm", "universal-pathlib"),
    # A format's specification, or exact arithmetic, fixes what they return.
    *("apsw", "backports-zstd", "google-crc32c", "numpy", "protobuf", "py7zr", "pydantic"),
    # They read and score datasets, and write none.
    *("rouge-score", "seqio", "t5", "tensorflow"),
}


@functools.cache
def imported_modules(package):
    """Returns the third-party modules that a package imports, inside functions too."""
    names = set()
    for file in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.update(f"{node.module}.{alias.name}" for alias in node.names)
    modules = {".".join(name.split(".")[: 2 if name.startswith("google.") else 1]) for name in names}
    return modules - {*sys.stdlib_module_names, *OWN_PACKAGES, *OPTIONAL_MODULES}


@pytest.fixture(scope="module")
def modules_outside():
    """Returns a function that lists a package's imports that none of the given distributions supplies."""
    suppliers = importlib.metadata.packages_distributions() | GOOGLE_MODULES

    def find(package, distributions):
        return sorted(
            module
            for module in imported_modules(package)
            if distributions.isdisjoint(map(canonicalize_name, suppliers.get(module, ())))
        )

    return find


def by_name(lines):
    return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}


def setup_argument(name):
    keywords = [node for node in ast.walk(ast.parse((ROOT / "setup.py").read_bytes())) if isinstance(node, ast.keyword)]
    return next(ast.literal_eval(keyword.value) for keyword in keywords if keyword.arg == name)


def requirement_lines(name):
    lines = (ROOT / "requirements" / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


@pytest.mark.parametrize("package", OWN_PACKAGES)
def test_every_import_is_declared_or_installed_apart(modules_outside, package):
    lines = setup_argument("install_requires") + requirement_lines("no-deps.txt")
    for extra in setup_argument("extras_require").values():
        lines += extra
    assert imported_modules(package)
    assert modules_outside(package, by_name(lines).keys()) == []


def test_every_import_of_the_pipelines_is_known_to_decide_bytes_or_not(modules_outside):
    assert modules_outside("pipelines", DECIDE_BYTES | DO_NOT_DECIDE_BYTES) == []


def test_what_decides_bytes_is_pinned_at_the_locked_version_and_nothing_else_is():
    required = by_name(setup_argument("install_requires"))
    locked = by_name(requirement_lines("lock.txt"))
    pins = {name: needed.specifier for name, needed in required.items() if "==" in str(needed.specifier)}
    assert pins == {name: locked[name].specifier for name in DECIDE_BYTES}


def test_the_lock_holds_every_required_package_at_an_allowed_version_and_names_no_host():
    required = by_name(setup_argument("install_requires"))
    locked = [Requirement(line) for line in requirement_lines("lock.txt")]
    assert required.keys() <= {pin.name for pin in locked}
    for pin in locked:
        if pin.name in required:
            assert str(pin.specifier).removeprefix("==") in required[pin.name].specifier
    assert "://" not in (ROOT / "requirements/lock.txt").read_text()
