import shutil

import pytest

OFFLINE = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE.split())


@pytest.fixture
def browse(browser):
    """Opens a report, and fails the test on any error in it or any request from it."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(15_000)
    faults = []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or faults.append(r))

    def open_report(location):
        page.goto(location.path.as_uri())
        page.wait_for_selector("[aria-busy]", state="detached")
        return page

    yield open_report
    page.close()
    assert faults == []
