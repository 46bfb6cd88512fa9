"""The page in Chromium."""

import re
import sys

import pytest
from selenium import webdriver
from selenium.webdriver import Keys

from looper import GiveUp
from tests import servers
from tests.reports.support import MAILINGS, fail_with
from tests.support import eventually


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = servers.program("chromium")
    for flag in ("headless=new", "no-sandbox", "no-proxy-server", "disable-background-networking"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    return webdriver.Chrome(options, webdriver.ChromeService(servers.program("chromedriver")))


def emulate(browser, width, scheme):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


@pytest.fixture
def browser():
    try:
        with chromium() as started:
            yield started
    except servers.NotInstalled as error:
        pytest.skip(f"{error}, so the page is not tested in a browser")


@pytest.mark.only("sqlite")
def test_on_a_phone_in_the_dark_and_by_keyboard(db, spawn, browser):
    def text():
        return browser.execute_script("return document.body ? document.body.innerText : ''")

    def tab_to(label):
        for _ in range(20):
            webdriver.ActionChains(browser).send_keys(Keys.TAB).perform()
            if (focused := browser.switch_to.active_element).accessible_name.startswith(label):
                return focused
        raise AssertionError(f"the keyboard never reached {label}")

    db.add(2)
    server = spawn(
        [sys.executable, "-m", "looper", "web"], "--db", db.url, "--table=mailings", "--port=0"
    )
    server.says("token=")
    emulate(browser, 360, "dark")
    browser.get(re.search(r"http\S+", server.output)[0])
    field = tab_to("Why")
    field.send_keys("1")
    fail_with(db, GiveUp("<img src=x> " + "unbroken" * 20))
    eventually(lambda: "<img src=x>" in text())  # with no reload, and no loss of what was typed
    assert browser.switch_to.active_element.get_attribute("value") == "1"
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    colour = browser.execute_script("return getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", colour))) < 50

    button = tab_to("Discard")
    button.send_keys(Keys.ENTER)
    browser.switch_to.alert.dismiss()
    assert MAILINGS.status(db.engine).parked == 1
    button.send_keys(Keys.ENTER)
    browser.switch_to.alert.accept()
    eventually(lambda: "1 row(s) discarded" in text())
    tab_to("Why").send_keys("1", Keys.ENTER)
    eventually(lambda: "Row 1 was discarded" in text())
    tab_to("Retry").send_keys(Keys.ENTER)
    eventually(lambda: "Row 1 is due" in text())
    assert browser.get_log("browser") == []

    tab_to("Back").send_keys(Keys.ENTER)
    eventually(lambda: "Backlog" in text())
    server.kill()
    eventually(lambda: "does not answer" in text())
