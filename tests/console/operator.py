"""Uses the console as a person would."""

import os
from pathlib import Path

from playwright.sync_api import expect

from tests.rig import TOKEN


def look(page, name):
    """On a desktop in light and on a phone in dark, nothing is wider than the screen."""
    for device, width, scheme in (("phone", 390, "dark"), ("desktop", 1280, "light")):
        page.set_viewport_size({"width": width, "height": 720})
        page.emulate_media(color_scheme=scheme)
        if folder := os.environ.get("ISMSTREAM_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{device}.png"), full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
    assert page.locator("img").count() == 0


class Console:
    def __init__(self, page, rig):
        self.page, self.rig = page, rig
        self.main, self.effect, self.toast = (page.locator(one) for one in ("main", "#effect", "#toast"))

    def start(self, path=""):
        self.url, self.run = self.rig.open_console(), self.rig.start()
        self.run.logged("started the console")
        self.sign_in(f"{self.url}/{path}")

    def sign_in(self, url, token=TOKEN):
        self.page.goto(url)
        self.page.get_by_label("Token").fill(token)
        self.page.keyboard.press("Enter")
        expect(self.page.get_by_role("navigation")).to_be_visible()

    def open(self, path):
        self.page.goto(f"{self.url}/{path}")

    def button(self, name):
        return self.main.get_by_role("button", name=name, exact=True)

    def press(self, name):
        self.button(name).click()

    def confirm(self):
        self.page.locator("#confirm").click()

    def shows(self, text, within="main"):
        expect(self.page.locator(within).first).to_contain_text(text)
