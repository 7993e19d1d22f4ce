"""Chromium, for the tests of pages."""

import shutil
from contextlib import contextmanager
from functools import cache

from playwright.sync_api import sync_playwright

SCREENS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 375, "height": 667}}
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium():
    """Yields a browser. Only one can be open at a time, so a fixture of it has the scope of a module at most."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@contextmanager
def opened(browser, url, screen="desktop", theme="light"):
    """Yields a tab at `url`, and fails if a script of the page does."""
    page = browser.new_page(viewport=SCREENS[screen], color_scheme=theme, is_mobile=screen == "phone")
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    try:
        page.goto(url)
        yield page
    finally:
        page.close()
    assert errors == []


@contextmanager
def viewer():
    """Yields a function that shows a page with no script. It keeps a tab for each screen, as one is slow to open."""
    with chromium() as browser:
        tab = cache(lambda screen: browser.new_page(viewport=SCREENS[screen], is_mobile=screen == "phone"))

        def view(url, screen="desktop", theme="light"):
            page = tab(screen)
            page.emulate_media(color_scheme=theme)
            page.goto(url)
            assert page.evaluate("[document.scripts.length, scrollY]") == [0, 0]
            return page

        yield view


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth") > page.viewport_size["width"]


def on_screen(locator):
    """Whether all of an element can be seen without scrolling."""
    box, screen = locator.bounding_box(), locator.page.viewport_size
    return box is not None and box["y"] >= 0 and box["y"] + box["height"] <= screen["height"] + 1
