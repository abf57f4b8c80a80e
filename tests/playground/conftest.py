import pytest

from tests.polling import eventually


class Page:
    def __init__(self, driver):
        self.driver = driver

    def __call__(self, selector):
        return eventually(lambda: self.all(selector))[0]

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def open(self, url, view):
        self.driver.get("about:blank")
        self.driver.execute_cdp_cmd("Storage.clearDataForOrigin", {"origin": url, "storageTypes": "all"})
        self.driver.get(f"{url}/#{view}")
        return self

    def texts(self, selector):
        """Read in one step, since a stream replaces elements."""
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.value ?? e.textContent)"
        return self.driver.execute_script(script, selector)

    def shows(self, selector, text=""):
        return eventually(
            lambda: next((each for each in self.texts(selector) if each and text in each), None)
        )

    def type(self, selector, text):
        """As a paste, since chromedriver types slowly, and no emoji."""
        self.driver.execute_script("arguments[0].focus(); arguments[0].select()", self(selector))
        self.driver.execute_cdp_cmd("Input.insertText", {"text": text})

    def click(self, selector):
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", self(selector))
        self(selector).click()


@pytest.fixture
def page(browser):
    """Every test also checks that no script failed, and that nothing broke the content security policy."""
    browser.set_window_size(1280, 900)
    browser.switch_to.new_window("tab")
    yield Page(browser)
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []
