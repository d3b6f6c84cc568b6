import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def engine():
    """One Chromium for all the tests of a file."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not on the path")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium)
        yield launched
        launched.close()


@pytest.fixture
def browser(engine, tmp_path):
    """Opens a result's page or a file, and fails the test if the page makes a request or throws."""
    trouble = []
    pages = []

    def opened(file, **options):
        if hasattr(file, "to_html"):
            text = file.to_html()
            file = tmp_path / f"page{len(pages)}.html"
            file.write_text(text, encoding="utf-8")
        page = engine.new_page(**options)
        pages.append(page)
        address = Path(file).resolve().as_uri()
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda x: x.url in (address, "data:,") or trouble.append(x.url))
        page.goto(address)
        return page

    yield opened
    for page in pages:
        page.close()
    assert not trouble
