import shutil
from pathlib import Path

import pytest

import kfac_cli as k
from tests.support import DATA, gram, training

HOSTILE = '</script><img src=x onerror="document.title=1">{{ 7 * 7 }}'


@pytest.fixture
def browser():
    """Opens a file, and fails the test if the page makes a request or throws."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("Chromium is not on the path")
    from playwright.sync_api import sync_playwright

    trouble = []
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path)

        def opened(file, **options):
            page, address = chromium.new_page(**options), Path(file).resolve().as_uri()
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("console", lambda message: trouble.append(message.text))
            page.on("request", lambda x: x.url == address or trouble.append(x.url))
            page.goto(address)
            return page

        yield opened
        chromium.close()
    assert not trouble


def test_a_page_needs_no_network(kfac):
    assert kfac("check --html r.html", DATA / "soap/optimizer.pt").code == 0
    assert "http" not in Path("r.html").read_text().replace("http-equiv", "")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_run_by_keyboard(browser, tmp_path, scheme):
    k.history(*training("non-finite", layers=12).values(), html=tmp_path / "r.html")
    page = browser(tmp_path / "r.html", color_scheme=scheme, viewport={"width": 360, "height": 700})
    assert page.inner_text("h1").startswith("First bad checkpoint: step 50.")
    assert page.inner_text("#detail h2") == "fc1.weight"
    assert "✕" in page.text_content("#map [aria-pressed=true]")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.keyboard.press("Tab")
    page.keyboard.type("FC1")
    assert page.inner_text("#count") == "3 of 12"
    for key in ("Tab", "Tab", "ArrowDown"):
        page.keyboard.press(key)
    assert page.inner_text("#detail h2") == "fc10.weight"
    assert page.locator("#detail .curve").count() == 3


def test_names_stay_text(browser, tmp_path):
    source = {HOSTILE: {"A": gram(3), "G": 0 * gram(3)}, "fc": {"A": gram(4), "G": gram(2)}}
    k.check(source, damping=1e-3, html=tmp_path / "r.html")
    page = browser(tmp_path / "r.html")
    assert (page.inner_text("#detail h2"), page.locator("img").count()) == (HOSTILE, 0)
    assert HOSTILE in page.inner_text(".findings")
    page.get_by_role("button", name="fc", exact=True).click()
    assert page.locator("#detail .damping").count() == 2
