"""What the tests of the built site share. They drive it from its files, in headless Chromium.

Run `make book` first, or name another build's `html` folder in BOOK_SITE. `conftest.py` gives every
test the fixtures `browser`, `window` and `page`.
"""

import json
import os
import re
import shutil
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
SITE = Path(os.getenv("BOOK_SITE") or ROOT / "_build/html").resolve()
PAGES = re.findall(r"(?:file|root): chapters/(\w+)", (ROOT / "_toc.yml").read_text())
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
PHONE = {"width": 360, "height": 740}
DESKTOP = {"width": 1440, "height": 900}


def unavailable(reason):
    (pytest.fail if os.getenv("REQUIRE_SITE") else pytest.skip)(reason)


@pytest.fixture(scope="module")
def browser():
    if not (SITE / "index.html").exists():
        unavailable("the site is not built: run `make book`")
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        unavailable("there is no Chromium on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("playwright is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def window(browser):
    """Tests share it, because Chromium takes as long to open a window as to load a chapter."""
    with browser.new_context(viewport=DESKTOP, offline=True) as context:
        context.new_page()  # The window would close with its last tab.
        yield context


@pytest.fixture
def page(window):
    """A tab that fails its test on an outside request, a missing file or a script error."""
    problems = []
    tab = window.new_page()

    def requested(request):
        url = urlsplit(request.url)
        if url.scheme not in ("data", "blob") and not (
            url.scheme == "file" and Path(unquote(url.path)).exists()
        ):
            problems.append(f"requested {request.url}")

    tab.on("request", requested)
    tab.on("pageerror", lambda error: problems.append(str(error)))
    tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
    yield tab
    tab.evaluate("location.protocol === 'file:' && localStorage.clear()")
    tab.close()
    assert problems == []


def visit(page, name):
    page.goto((SITE / f"chapters/{name}.html").as_uri())
    page.evaluate("window.MathJax?.startup?.promise")


def settle(page):
    """Wait for the scripts that answer a change of size, and then each other, a frame at a time."""
    page.evaluate(
        "async () => { for (const _ of Array(6)) await new Promise(requestAnimationFrame) }"
    )


def write_short_book(home, cell):
    """Write the sources of a book with our settings and one chapter, which holds `cell`."""
    from nbformat import v4, write

    shutil.copytree(ROOT / "_static", home / "_static")
    shutil.copy(ROOT / "_config.yml", home)
    (home / "_toc.yml").write_text("format: jb-book\nroot: chapters/start\n")
    (home / "chapters").mkdir()
    text = '# Start\n\n## Install and run\n\n<p id="package-files"></p>'
    cells = [v4.new_markdown_cell(text), v4.new_code_cell(cell)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    write(notebook, home / "chapters/start.ipynb")
    return home


@cache
def search_index():
    """The sections of each page, as the search page gets them."""
    text = (SITE / "search-text.js").read_text(encoding="utf-8")
    pages = json.loads(text[text.index("[") : text.rindex("]") + 1])
    return {page["url"]: page["sections"] for page in pages}


@cache
def anchors(path):
    return set(re.findall(r'\bid="([^"]+)"', path.read_text(encoding="utf-8")))


def broken(link):
    url = urlsplit(link)
    path = Path(unquote(url.path))
    if url.scheme != "file":
        return False
    if not (path.is_file() and path.is_relative_to(SITE)):
        return True
    return bool(url.fragment) and unquote(url.fragment) not in anchors(path)
