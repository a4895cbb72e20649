import ast
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

from sae.cli import main

ROOT = Path(__file__).parents[1]
IGNORED_PATTERNS = ("__pycache__", ".*")


def list_files(*directories):
    paths = (
        path.relative_to(ROOT) for directory in directories for path in (ROOT / directory).rglob("*") if path.is_file()
    )
    return {path.as_posix() for path in paths if not any(part.startswith((".", "__pycache__")) for part in path.parts)}


def find_imports():
    """The modules that each source file imports, at its top or in a function."""
    modules_by_file = {name: set() for name in list_files("sae", "probes") if name.endswith(".py")}
    for name, modules in modules_by_file.items():
        for node in ast.walk(ast.parse((ROOT / name).read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                modules.update(prefix + alias.name for alias in node.names)
    return modules_by_file


def test_the_wheel_contains_the_packages_and_the_sdist_the_project(tmp_path):
    directories = ("sae", "probes", "benchmarks", "configs", "docs", "scripts", "tests")
    for name in directories:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns(*IGNORED_PATTERNS))
    for name in "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "saes").mkdir()  # a user's run, whose page quotes their corpus
    (tmp_path / "saes" / "index.html").touch()
    build = "from setuptools import build_meta as b; b.build_wheel('dist'); b.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == list_files("sae", "probes")
    with tarfile.open(*tmp_path.glob("dist/*.tar.gz")) as sdist:
        assert {name.partition("/")[2] for name in sdist.getnames()} >= list_files(*directories)


def test_the_dependencies_are_the_libraries_that_the_source_find_imports():
    modules = set().union(*find_imports().values())
    # Triton comes with CUDA builds of torch.
    external = {module.split(".")[0] for module in modules} - {"sae", "probes", "triton", *sys.stdlib_module_names}
    distributions = packages_distributions()
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    imported = {distributions[module][0].lower().replace("_", "-") for module in external}
    assert imported == {re.match(r"[\w-]+", line)[0] for line in declared}


def test_the_command_prints_the_release(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.split() == [
        "sparsescope",
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"],
    ]
