"""The built site's search: what comes first, what it quotes, and where a result opens."""

from urllib.parse import quote

import pytest
from built_site import DESKTOP, PHONE, SITE, broken, search_index, visit

TITLES = "#search-results h2 a"

# Whether the middle of the node is on the screen, with nothing lying over it.
SEEN = """(node) => {
    const { x, y, width, height } = node.getClientRects()[0];
    return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


def search(page, words):
    """Return the chapters that were found, best first."""
    page.goto(f"{(SITE / 'search.html').as_uri()}?q={quote(words)}")
    links = page.eval_on_selector_all(TITLES, "links => links.map((link) => link.pathname)")
    return [link.rsplit("/", 1)[1].removesuffix(".html") for link in links]


def opened_match(page):
    match = page.locator("mark.search-current")
    match.wait_for()
    page.evaluate("window.MathJax?.startup?.promise")
    page.wait_for_function(SEEN, arg=match.element_handle())
    return match


@pytest.mark.parametrize(
    ("words", "chapter"),
    [
        ("channels_last", "batch_norm"),
        ("leaky_relu", "relu"),
        ("simd_sum", "huber"),
        ("online softmax", "softmax"),
        ("Coalesce", "gpu"),
        ("what is occupancy?", "gpu"),
    ],
)
def test_the_chapter_that_teaches_it_comes_first(page, words, chapter):
    assert search(page, words)[0] == chapter


def test_both_spellings_find_the_same(page):
    assert search(page, "vectorized") == search(page, "vectorised") != []


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_result_is_quoted_and_opens_at_its_marked_match(page, size):
    page.set_viewport_size(size)
    visit(page, "relu")
    page.keyboard.press("Control+k")
    page.keyboard.type("channels_last\n")
    excerpt = page.locator(".search-excerpt").first
    assert excerpt.locator("mark").first.inner_text() == "channels_last"
    assert len(excerpt.inner_text()) > 40
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    links = page.eval_on_selector_all("#search-results a", "all => all.map((link) => link.href)")
    assert [link for link in links if broken(link)] == []

    page.locator(TITLES).first.click()
    match = opened_match(page)
    assert match.inner_text() == "channels_last"
    assert match.evaluate("node => getComputedStyle(node).backgroundColor") != "rgba(0, 0, 0, 0)"
    page.keyboard.press("Escape")
    assert page.locator("mark").count() == 0


@pytest.mark.parametrize(
    ("kind", "chapter", "word", "holder"),
    [
        ("folded", "relu", "solution", "details[open]"),
        ("code", "softmax", "thread_position_in_threadgroup", ".obo-pane"),
    ],
    ids=["a folded cell", "the other language's tab"],
)
def test_a_hidden_match_is_shown(page, kind, chapter, word, holder):
    page.set_viewport_size(PHONE)
    anchor, number = next(
        (section["anchor"], number)
        for section in search_index()[f"chapters/{chapter}.html"]
        for number, passage in enumerate(section["passages"])
        if passage[0] == kind and word in passage[1]
    )
    page.goto(f"{(SITE / f'chapters/{chapter}.html').as_uri()}?find={word}&at={number}#{anchor}")
    assert opened_match(page).evaluate("(node, holder) => !!node.closest(holder)", holder)


def test_a_link_from_an_earlier_edition_still_opens_at_a_match(page):
    page.goto((SITE / "chapters/start.html").as_uri() + "?find=wheel&at=999#install-and-run")
    assert opened_match(page).inner_text() == "wheel"


@pytest.mark.parametrize("words", ["zzyzx", "<img src=x> zzyzx", "(*[", "constructor zzyzx"])
def test_a_query_without_a_match_is_repeated_as_text(page, words):
    assert search(page, words) == []
    count = page.locator(".search-count").inner_text()
    assert count.startswith("No page has") and words in count
