"""Fixtures for a real browser, and checks of a page's layout."""

import shutil

import pytest

from tests.support import require

TIMEOUT_MS = 60_000
WIDTHS = {"desktop": 1280, "phone": 390}

# What sticks out of the page or of its card, and labels of an axis that overlap.
_LAYOUT_ERRORS = """() => {
  const errors = [], root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) errors.push(`the page scrolls sideways: ${root.scrollWidth}`);
  for (const card of document.querySelectorAll(".card, .scroll, .socket, .device")) {
    if (card.scrollWidth > card.clientWidth + 1) errors.push(`cut off: ${card.textContent.trim().slice(0, 80)}`);
  }
  const labels = [...document.querySelectorAll(".chart text[y='100%'][dy='17']")].map((e) => e.getBoundingClientRect());
  const shown = labels.filter((box) => box.width);
  if (shown.some((box, place) => place && shown[place - 1].right > box.left)) errors.push("labels overlap");
  return errors;
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium")
    require(chromium, "chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def page(browser):
    """A script that fails, or anything that is refused or loaded from outside, fails the test."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: "127.0.0.1" in request.url or errors.append(request.url))
        yield page
    assert errors == []


def assert_readable(page, url, *paths):
    """Each page fits a desktop's screen and a phone's."""
    for path in paths:
        assert page.goto(url + path).status == 200
        for name, width in reversed(WIDTHS.items()):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(_LAYOUT_ERRORS) == [], (path, name)
