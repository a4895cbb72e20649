"""The manual's commands, flags and links. `make examples` runs its Python."""

import io
import re
import runpy
import shlex
import sys
from contextlib import redirect_stdout, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from sae.cli import COMMANDS, main, shell

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def parse_page(page):
    """The lines of its code blocks other than Python, and the rest of its text."""
    text = page.read_text(encoding="utf-8")
    blocks = "".join(code for language, code in FENCE.findall(text) if language != "python")
    return [line.removeprefix("$ ") for line in blocks.replace("\\\n", " ").splitlines()], FENCE.sub("", text)


@cache
def list_flags(program, subcommand=""):
    """Those that --help lists, for a subcommand of `sae` or for a script."""
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        if program == "sae":
            main([subcommand, "--help"])
        elif re.search("tyro|argparse", (ROOT / program).read_text()):  # any other script would run
            with patch.object(sys, "argv", [program, *subcommand.split(), "--help"]):
                runpy.run_path(str(ROOT / program), run_name="__main__")
    return set(FLAG.findall(re.sub(r"\x1b\[[\d;]*m", "", output.getvalue())))


@for_each_page
def test_each_sae_command_parses(page, monkeypatch):
    def parse_and_stop(*args, parse=shell.parse_options):
        parse(*args)
        raise SystemExit

    monkeypatch.setattr(shell, "parse_options", parse_and_stop)
    for line in parse_page(page)[0]:
        if command := re.match(r"(?:torchrun .*? -m )?sae (.*)", line):
            with pytest.raises(SystemExit):
                main(shlex.split(command[1], comments=True))


@for_each_page
def test_each_script_flag_and_make_target_exists(page):
    lines, prose = parse_page(page)
    quoted = [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose)]
    known_flags = set().union(*(list_flags("sae", command) for command in COMMANDS))
    for code in lines + quoted:
        if command := re.match(r"sae (\w+)", code):
            assert command[1] in COMMANDS and set(FLAG.findall(code)) <= list_flags("sae", command[1]), code
        elif command := re.match(r"python (?:-m (benchmarks\S+)|(\S+\.py))( [a-z]+\b)?", code):
            script = command[2] or command[1].replace(".", "/") + ".py"
            if script.startswith("benchmarks"):
                pytest.importorskip("sae_lens")
            script_flags = list_flags(script, command[3] or "")
            assert set(FLAG.findall(code)) <= script_flags, code
            known_flags |= script_flags
        elif command := re.match(r"make (\w+)", code):
            assert f"\n{command[1]}:" in (ROOT / "Makefile").read_text(), code
    assert {flag for code in quoted if code.startswith("--") for flag in FLAG.findall(code)} <= known_flags


@for_each_page
def test_each_link_has_a_target(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", parse_page(page)[1]):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", parse_page(target)[1], re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], name


@pytest.fixture(scope="module")
def api_generator():
    pytest.importorskip("griffe")
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "generate_api.py")))


def test_the_api_reference_is_current(api_generator):
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == api_generator.generate_page(), "run `make api`"


def test_each_public_function_documents_its_parameters(api_generator):
    objects = list(api_generator.load_public_objects().values())
    objects += [member for value in objects for member in api_generator.get_public_members(value)]
    undocumented = [
        f"{function.path}({parameter.name})"
        for function in objects
        if function.is_function
        for parameter in api_generator.get_parameters(function)
        if not re.search(rf"\b{parameter.name}\b", function.docstring.value)
    ]
    assert not undocumented
