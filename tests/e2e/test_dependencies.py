"""An install without constraints.txt must not resolve a release that was never tested."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.service import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
DEFAULT_REQUIREMENTS = PYPROJECT["project"]["dependencies"]


def parse_requirements(*groups):
    return [Requirement(line) for group in groups for line in group]


def get_next_breaking_version(version):
    return Version(f"{version.major + 1}" if version.major else f"0.{version.minor + 1}")


def test_every_dependency_allows_pinned_version_and_has_upper_bound():
    pinned_requirements = parse_requirements((ROOT / "constraints.txt").read_text().splitlines())
    # The unconstrained install in test_packaging.py has run these newer releases.
    newer_tested_versions = {"fastapi": "0.171", "typer": "0.37"}
    for requirement in parse_requirements(DEFAULT_REQUIREMENTS, *EXTRAS.values()):
        name = canonicalize_name(requirement.name)
        versions = [
            Version(str(pin.specifier).lstrip("="))
            for pin in pinned_requirements
            if pin.name == name
        ]
        assert versions, f"{name} is not in constraints.txt: run `make constraints`"
        assert all(version in requirement.specifier for version in versions), name
        if name != "tzdata":
            newest_version = max(*versions, Version(newer_tested_versions.get(name, "0")))
            assert get_next_breaking_version(newest_version) not in requirement.specifier, name


def test_every_imported_library_is_a_declared_dependency():
    requirements = parse_requirements(DEFAULT_REQUIREMENTS, EXTRAS["transformers"], EXTRAS["train"])
    declared_names = {canonicalize_name(requirement.name) for requirement in requirements}
    declared_names.add("mypy-boto3-s3")  # imported only for type checking
    package_directories = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    modules = set()
    for path in (
        path for directory in package_directories for path in (ROOT / directory).rglob("*.py")
    ):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    distributions = packages_distributions()
    undeclared_modules = {
        module
        for module in modules - sys.stdlib_module_names
        if not module.startswith("captiond")
        and declared_names.isdisjoint(map(canonicalize_name, distributions.get(module, [module])))
    }
    assert "tokenizers" in modules
    assert not undeclared_modules
