"""The code in the docs runs: Python blocks, configs and command lines."""

import os
import pkgutil
import re
import shlex
from unittest import mock

import pytest
import typer

from jaxmoe.experiments.config import load_config, parse_override
from jaxmoe.models.hf.families import FAMILIES
from tests.docs.pages import FENCE, PAGES, ROOT, blocks, inline_code
from tests.released import surface

# The first line of a block that cannot run here.
NEEDS = re.compile(r"\s*# Needs (a download|a GPU|several hosts)\b")
COMMAND = re.compile(r"(?:^|\s)(?:jaxmoe|-m (jaxmoe|parity))(?=\s|$)(.*)")


def each_page(wanted=lambda page: True):
    return pytest.mark.parametrize("page", [p for p in PAGES if wanted(p)], ids=lambda p: p.name)


def runnable(page):
    return [block for block in blocks(page, "python") if not NEEDS.match(block)]


def test_every_block_has_a_language_that_is_tested_or_is_plain_text():
    languages = {found[1] for page in PAGES for found in FENCE.finditer(page.read_text("utf-8"))}
    assert languages == {"python", "toml", "sh", "text"}


@each_page(lambda page: blocks(page, "python"))
def test_python_compiles(page):
    for block in blocks(page, "python"):
        compile(block, page, "exec")


@pytest.mark.slow
@each_page(runnable)
def test_python_runs(page, tmp_path, monkeypatch):
    """A page's blocks run in order in one namespace, as a reader would type them."""
    if any(re.search(r"import .*\btorch\b", block) for block in runnable(page)):
        pytest.importorskip("torch")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXMOE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "environ", dict(os.environ))  # a run sets JAX's variables
    namespace = {"__name__": "__main__"}
    with mock.patch.dict(FAMILIES):  # a page may register one
        for block in runnable(page):
            exec(compile(block, page, "exec"), namespace)


@each_page(lambda page: blocks(page, "toml"))
def test_configs_load(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "config.toml").write_text(block, "utf-8")
        load_config(tmp_path / "config.toml")


def parse(program, arguments):
    """The parsed arguments. Nothing is run, and a mistake raises."""
    command = typer.main.get_command(pkgutil.resolve_name(surface.COMMANDS[program]))
    if arguments and not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    parsed = command.make_context(program, arguments).params
    keys = surface.config_keys(pkgutil.resolve_name("jaxmoe.experiments.config.Config"))
    for setting in parsed.get("settings") or ():
        assert parse_override(setting)[0] in keys
    return parsed


def command_lines(page):
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            if found := COMMAND.search(line.partition("#")[0]):
                yield found[1] or "jaxmoe", shlex.split(found[2])


@each_page(lambda page: any(command_lines(page)))
def test_command_lines_parse(page):
    for program, arguments in command_lines(page):
        parse(program, arguments)


@pytest.mark.parametrize(
    ("line", "message"),
    [("train --step-count 2", "step-count"), ("export RUN", "OUT|out"), ("train --set k=2", "'k'")],
)
def test_a_wrong_command_line_does_not_parse(line, message):
    with pytest.raises(Exception, match=message):
        parse("jaxmoe", line.split())


def test_commands_in_sentences_and_their_flags_exist():
    """These are fragments, such as `jaxmoe train --resume`, which need not be complete."""
    named = set()
    for span in (span for page in PAGES for span in inline_code(page)):
        if found := re.match(r"(?:python -m (parity)|jaxmoe(?= ))( [a-z]+)?(.*)", span):
            command = (found[1] or "jaxmoe") + (found[2] or "")
            named |= {command, *(f"{command} {f}" for f in re.findall(r"--[\w-]+", found[3]))}
    flags = surface.flags()
    commands = {flag.rpartition(" ")[0] for flag in flags}
    assert "jaxmoe train --resume" in named
    assert named - {*flags, *commands, *(f"{command} --help" for command in commands)} == set()


def dotted_names(text):
    """`jaxmoe.a.b`, also without its first word, and what a `from` line imports."""
    names = re.findall(r"(?<![\w./-])(?:jaxmoe|parity)(?:\.[A-Za-z_]\w*)+", text)
    for module, imported in re.findall(r"from ((?:jaxmoe|parity)[\w.]*) import ([\w, ]+)", text):
        names += [f"{module}.{name.split()[0]}" for name in imported.split(",") if name.strip()]
    for short in re.findall(r"`((?:routing|models|experiments|testing)(?:\.\w+)+)", text):
        names.append(f"jaxmoe.{short}")
    return {name for name in names if not name.endswith((".md", ".json", ".py", ".toml", ".html"))}


def test_every_dotted_name_imports():
    names = {name for page in PAGES for name in dotted_names(page.read_text("utf-8"))}
    assert {"jaxmoe.Trainer", "jaxmoe.experiments.config.load_config"} <= names
    missing = []
    for name in sorted(names):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    assert missing == []
