"""Every page of the built site: its mathematics, links, figures, and how it reads on a phone."""

import re

import pytest
from built_site import DESKTOP, PAGES, PHONE, SITE, broken, search_index, settle, visit

UNRENDERED_MATHS = r"""() => {
    const article = document.querySelector("article.bd-article").cloneNode(true);
    const bad = [...article.querySelectorAll(
        '.math:not(:has(mjx-container)), mjx-merror, mjx-mtext[style*="red"]'
    )].map((node) => node.textContent);
    article.querySelectorAll("pre, code, script, style, svg, .math").forEach((n) => n.remove());
    return bad.concat(article.textContent.match(/\$\S[^$\n]*\$|\$\$|\\[a-z]+\{.{0,20}/g) || []);
}"""

# The theme clips the main column, so content can be cut off without the page scrolling.
TOO_WIDE = """() => {
    const scrolls = (node) => node.tagName !== "ARTICLE" && (
        getComputedStyle(node).overflowX !== "visible" || scrolls(node.parentElement)
    );
    return [...document.querySelectorAll("article.bd-article *:not(svg *, mjx-assistive-mml *)")]
        .filter((node) => node.getBoundingClientRect().right > innerWidth + 1)
        .filter((node) => !scrolls(node.parentElement))
        .map((node) => node.outerHTML.slice(0, 100));
}"""

# Whatever is cut off must fade at its edge, and all but code and inline formulas must say so too.
NO_SCROLL_CUE = """() => [...document.querySelectorAll("article :is(div, pre, .math, .MathJax)")]
    .filter((node) => node.checkVisibility() && node.scrollWidth > node.clientWidth + 2)
    .filter((node) => getComputedStyle(node).overflowX !== "visible")
    .filter((node) => getComputedStyle(node).maskImage === "none" || !(
        node.matches("pre, span") || getComputedStyle(node, "::before").content.includes("scroll")
    ))
    .map((node) => node.outerHTML.slice(0, 100))"""

BROKEN_WORDS = r"""() => {
    const article = document.querySelector("article");
    const walker = document.createTreeWalker(article, NodeFilter.SHOW_TEXT);
    const broken = [];
    while (walker.nextNode()) {
        const node = walker.currentNode;
        if (node.parentElement.closest("pre, script, style, svg, .math")) continue;
        // A name that is nearly as long as a line has to break somewhere.
        const text = node.data.replace(/\S{28,}/g, (name) => " ".repeat(name.length));
        for (const { 0: word, index } of text.matchAll(/\w{2,}/g)) {
            const range = new Range();
            range.setStart(node, index);
            range.setEnd(node, index + word.length);
            if (new Set([...range.getClientRects()].map((r) => r.top)).size > 1) broken.push(word);
        }
    }
    return broken;
}"""

# Matplotlib draws each label as a group of glyphs, scaled from a font of 100 units.
TINY_FIGURE_TEXT = """() => [...document.querySelectorAll("article svg")]
    .filter((svg) => [...svg.querySelectorAll("text, g:has(> [*|href*=DejaVu])")].some((text) => {
        const { a, b } = text.getScreenCTM();
        const size = text.matches("g") ? 100 : parseFloat(getComputedStyle(text).fontSize);
        return size * Math.hypot(a, b) < 8.9;
    }))
    .map((svg) => svg.closest("figure").querySelector("figcaption").textContent)"""

BACKTICKS = r"""() => {
    const article = document.querySelector("article").cloneNode(true);
    article.querySelectorAll("pre, code, script, style").forEach((node) => node.remove());
    return article.textContent.match(/.{0,30}`.{0,30}/g) ?? [];
}"""

# How many passages each section has, as `search-mark.js` counts them.
PASSAGES = """() => {
    const { passages, notText } = document.querySelector("script[data-passages]").dataset;
    const found = {};
    for (const node of document.querySelectorAll(passages)) {
        if (node.closest(notText) || node.parentElement.closest(passages)) continue;
        const { id } = node.closest("section[id]");
        found[id] = (found[id] ?? 0) + 1;
    }
    return found;
}"""


def move_every_control(figure):
    frame = figure.locator(".obo-frame")
    for control in figure.locator(".obo-controls :is(input, select)").all():
        slider = control.get_attribute("type") == "range"
        count = int(control.get_attribute("max")) + 1 if slider else control.locator("*").count()
        start, pictures = control.input_value(), set()
        for value in (*{"0", str(count // 2), str(count - 1)}, start):
            (control.fill if slider else control.select_option)(value)
            pictures.add(frame.inner_html())
        assert len(pictures) > 1 or count == 1, figure.locator("figcaption").last.inner_text()


@pytest.mark.parametrize("name", PAGES)
def test_page(page, name):
    visit(page, name)
    assert page.evaluate(UNRENDERED_MATHS) == []
    # Otherwise a search result opens at some other match than the one that it quoted.
    sections = search_index()[f"chapters/{name}.html"]
    assert page.evaluate(PASSAGES) == {s["anchor"]: len(s["passages"]) for s in sections}
    links = page.eval_on_selector_all("a[href]", "links => links.map((link) => link.href)")
    assert [link for link in links if broken(link)] == []
    assert page.locator("article img:not([alt]), .obo-plot:not([aria-label])").count() == 0

    page.eval_on_selector_all("article details", "all => all.forEach((d) => { d.open = true; })")
    for figure in page.locator(".obo-live").all():
        move_every_control(figure)
    assert page.evaluate(BACKTICKS) == []
    for size in (DESKTOP, PHONE):
        page.set_viewport_size(size)
        page.wait_for_function("document.documentElement.scrollWidth <= innerWidth", timeout=5000)
        settle(page)
        assert page.evaluate(TOO_WIDE) == []
        assert page.evaluate(NO_SCROLL_CUE) == []
    assert page.evaluate(BROKEN_WORDS) == []
    assert page.evaluate(TINY_FIGURE_TEXT) == []


@pytest.mark.parametrize("name", ["relu", "clamp", "shrink", "elu", "huber"])
def test_a_slider_changes_the_pixels_of_its_figure(page, name):
    visit(page, name)
    figure = page.locator(".obo-live:has(input)").first
    pictures = []
    for key in ("Home", "End"):
        figure.locator("input").first.press(key)
        pictures.append(figure.locator(".obo-frame").screenshot())
    assert pictures[0] != pictures[1]


def test_pointing_at_an_element_shows_its_place_in_memory(page):
    visit(page, "copy")
    figure = page.locator(".obo-live:has([data-point])").first
    element = figure.locator("[data-point][data-note]").nth(1)
    element.hover()
    assert figure.locator(".on[data-key]").count() > 0
    assert figure.locator(".obo-status").text_content() == element.get_attribute("data-note")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_figures_follow_the_theme(page, theme):
    page.emulate_media(color_scheme=theme)
    visit(page, "relu")
    ink = page.locator(".obo-plot").first.evaluate("node => getComputedStyle(node).color")
    assert (int(re.search(r"\d+", ink)[0]) > 128) == (theme == "dark")


def test_a_solution_is_folded_until_asked_for(page):
    visit(page, "relu")
    verdict = page.get_by_text("the solution passes.").first
    assert not verdict.is_visible()
    page.get_by_text("Show the solution").first.click()
    assert verdict.is_visible()


def test_the_front_page_opens_and_a_phone_can_reach_a_chapter(page):
    page.set_viewport_size(PHONE)
    page.goto((SITE / "index.html").as_uri())
    page.wait_for_url("**/chapters/index.html")
    page.locator("button.primary-toggle:visible").first.click()
    page.locator('.bd-sidebar-primary a[href="relu.html"]:visible').click()
    page.wait_for_url("**/relu.html")
