"""The examples in the manual and in the docstrings."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import tensor_engine as te

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Each block of Python, with the text block that follows it at once, which is what it prints."""
    return re.findall(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code, printed in examples(page):
        exec(compile(code, page.name, "exec"), names)
        assert capsys.readouterr().out == printed or not printed


@pytest.mark.parametrize("name", te.__all__)
def test_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = getattr(te, name)
    members = [getattr(public, each) for each in dir(public) if each[0] != "_"] if inspect.isclass(public) else []
    members += [getattr(public, each) for each in getattr(public, "__all__", ())]
    assert public.__doc__ and f"::: tensor_engine.{name}\n" in (ROOT / "docs/api.md").read_text()
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    for each in (public, *members):
        runner.run(doctest.DocTestParser().get_doctest(each.__doc__ or "", {"np": np, "te": te}, name, None, None))
    assert not runner.failures


def test_the_readme_links_to_every_page():
    links = set(re.findall(r"\]\((docs/[\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert links == {f"docs/{page.name}" for page in PAGES[1:]}
