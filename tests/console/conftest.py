import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.operator import Console
from tests.servers import program

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        opened = browser.new_page(viewport={"width": 1280, "height": 720}, ignore_https_errors=True)
        opened.set_default_timeout(60_000)
        opened.asked, opened.faults = [], []
        opened.on("request", lambda request: opened.asked.append(request.url))
        opened.on("pageerror", lambda error: opened.faults.append(error))
        opened.on("console", lambda message: "Security Policy" in message.text and opened.faults.append(message.text))
        yield opened
        browser.close()


@pytest.fixture
def console(page, rig):
    yield Console(page, rig)
    assert page.faults == []
