"""The manual holds together, both as files in the repository and as a site."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

from tests.docs.pages import PAGES, ROOT, inline_code
from tests.released import surface
from tests.released.test_surface import RELEASED


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
    source = re.compile(r"(jaxmoe|parity|benchmarks|scripts|tests|examples)/[\w./-]*")
    paths = filter(source.fullmatch, inline_code(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    links = [f"({page.relative_to(ROOT)})" for page in PAGES if page.name != "README.md"]
    assert [link for link in links if link not in readme] == []


def public_names():
    modules = map(importlib.import_module, surface.PACKAGES)
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    return sorted({*names, *RELEASED["names"]})


def test_every_public_class_and_function_has_a_docstring():
    def documented(value):
        text = value.__doc__  # a dataclass without one is given its signature
        return text and not text.startswith(f"{value.__name__}(")

    values = {name: pkgutil.resolve_name(name) for name in public_names()}
    defined = {n: v for n, v in values.items() if inspect.isclass(v) or inspect.isfunction(v)}
    assert [name for name, value in defined.items() if not documented(value)] == []


@pytest.mark.slow
def test_the_site_builds_strictly_and_its_reference_lists_every_public_name(tmp_path):
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    reference = (tmp_path / "docs/api.html").read_text("utf-8")
    listed = map(pkgutil.resolve_name, re.findall(r'<h3 id="([\w.]+)"', reference))
    shown = {id(value) for value in listed}
    assert [name for name in public_names() if id(pkgutil.resolve_name(name)) not in shown] == []
    assert '.Trainer.step"' in reference and "d_hidden" in reference
    prose = re.sub(r"<pre.*?</pre>", "", reference, flags=re.DOTALL)
    assert "&gt;&gt;&gt;" not in prose and "<blockquote" not in prose, "doctests go under Examples:"
