"""With nothing but the built site, a reader can get the package and run a chapter."""

import json
import re
import shlex
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import nbformat
import pytest
from built_site import ROOT, SITE, broken, visit, write_short_book
from environments import Environment

from op_by_op.book import export

# The environment borrows the dependencies, so that nothing is fetched.
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")


def download(page):
    page.locator(".dropdown-download-buttons > button").click()
    with page.expect_download() as started:
        page.locator(".btn-download-source-button").click()
    return started.value.suggested_filename, started.value.path().read_text(encoding="utf-8")


def offered(page, suffix):
    """The file that "Install and run" links to, and the commands that it gives for it."""
    visit(page, "start")
    link = page.locator(f'#install-and-run a[href$="{suffix}"]')
    path = Path(url2pathname(urlsplit(link.evaluate("link => link.href")).path))
    commands = page.locator("#install-and-run pre", has_text=path.name).inner_text()
    return path, [shlex.split(line) for line in commands.splitlines()]


@pytest.fixture(params=["from disk", "from a server"])
def address(request, tmp_path):
    """The site's address, in a folder whose name would break a careless command."""
    folder = tmp_path / "Ann's book (2)"
    folder.symlink_to(SITE)
    if request.param == "from disk":
        yield folder.as_uri()
        return
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/{folder.name}"
        server.shutdown()


def test_a_downloaded_chapter_says_what_to_install_and_that_works(browser, address, tmp_path):
    with browser.new_page() as page:
        page.goto(f"{address}/chapters/relu.html")
        name, text = download(page)
    notebook = nbformat.reads(text, as_version=4)
    nbformat.validate(notebook)
    assert name == "relu.ipynb"
    (command,) = re.findall(r"^> %pip (.*)", notebook.cells[0].source, re.M)
    guard, setup, *_ = (cell.source for cell in notebook.cells if cell.cell_type == "code")

    environment = Environment(tmp_path / "venv")
    assert f"%pip {command}\n" in environment.run("python", "-c", guard, check=False).stderr
    environment.pip(*shlex.split(command), *OFFLINE)
    assert "book.setup()" in setup
    environment.run("python", "-c", f"{guard}\n{setup}")


def test_a_downloaded_chapter_has_the_books_code(page):
    def code(text):
        return [cell["source"] for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]

    visit(page, "relu")
    _, text = download(page)
    assert code(text)[1:] == code((SITE / "_sources/chapters/relu.ipynb").read_text("utf-8"))


@pytest.mark.parametrize("name", ["start", "benchmarks", "glossary", "bugs"])
def test_a_downloads_links_lead_to_the_site(page, name):
    visit(page, name)
    _, text = download(page)
    links = re.findall(r"\]\((?!https?:)(\w[^)\s]*)\)", text)
    assert links
    assert [link for link in links if not link.startswith("file:") or broken(link)] == []


def test_the_wheel_installs_as_the_page_says(page, tmp_path):
    wheel, [[_, *arguments]] = offered(page, ".whl")
    environment = Environment(tmp_path / "venv")
    environment.run("python", "-m", "pip", *arguments, *OFFLINE, cwd=wheel.parent)
    environment.run("python", "-c", "from op_by_op import book")


def test_the_source_archive_installs_as_the_page_says(page, tmp_path):
    archive, commands = offered(page, ".tar.gz")
    arguments = {program: rest for program, *rest in commands}
    with tarfile.open(archive) as opened:
        opened.extractall(tmp_path, filter="data")
    folder = tmp_path / arguments["cd"][0]
    assert (folder / arguments["jupyter"][-1]).is_file()
    assert {*folder.glob("chapters/*.ipynb")} == {
        folder / path.relative_to(ROOT) for path in ROOT.glob("chapters/*.ipynb")
    }
    environment = Environment(tmp_path / "venv")
    environment.run("python", "-m", "pip", *arguments["pip"][:2], *OFFLINE, cwd=folder)
    environment.run("python", "-c", "from op_by_op import book")


@pytest.fixture
def build_with(tmp_path, monkeypatch):
    """Builds a short book with a repository's address, and returns the status and its page."""
    pytest.importorskip("jupyter_book")

    def build(url):
        home = write_short_book(tmp_path / "home", "6 * 7")
        config = home / "_config.yml"
        config.write_text(re.sub(r"(?m)^  url: .*", f'  url: "{url}"', config.read_text()))
        monkeypatch.setattr(export, "_home", lambda: home)
        return export.main(tmp_path / "book"), tmp_path / "book/_build/html/chapters/start.html"

    return build


@pytest.mark.parametrize(
    ("url", "links"),
    [
        ("", []),
        ("https://gitlab.com/ann/book/", ["https://gitlab.com/ann/book"]),
        (
            "https://github.com/ann/op.by.op.git",
            [
                "https://colab.research.google.com/github/ann/op.by.op/blob/main/chapters/start.ipynb",
                "https://github.com/ann/op.by.op",
            ],
        ),
    ],
    ids=["none", "GitLab", "GitHub"],
)
def test_a_repositorys_address_brings_its_buttons(page, build_with, url, links):
    status, chapter = build_with(url)
    assert status == 0
    page.goto(chapter.as_uri())
    buttons = page.locator('.article-header-buttons a[href^="http"]')
    assert sorted(buttons.evaluate_all("all => all.map((link) => link.href)")) == links
    commands = re.findall(r"git\+(\S+)@main", page.locator("#install-and-run").inner_text())
    assert commands == links[-1:]


def test_a_malformed_address_stops_the_build(build_with, capsys):
    status, _ = build_with("github.com/ann")
    assert status == 1
    assert "must be empty or look like https://github.com/OWNER/NAME" in capsys.readouterr().err
