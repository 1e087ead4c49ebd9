"""A headless Chromium that reaches only this machine. The fixture `browser` gives one."""

import shutil

from selenium import webdriver

VIEWS = [(390, "light"), (390, "dark"), (1440, "light"), (1440, "dark")]

_FLAGS = (
    "--headless",
    "--no-sandbox",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_FAULTS = """
const page = document.documentElement, images = [...document.images].filter(image => image.src);
return {
    broken: images.filter(image => image.complete && !image.naturalWidth).length,
    overflow: page.scrollWidth - page.clientWidth,
    cut_tables: [...document.querySelectorAll("table")]
        .filter(table => table.getBoundingClientRect().right > page.clientWidth).length,
};
"""
_TEXTS = """
return [...document.querySelectorAll(arguments[0])]
    .filter(element => element.checkVisibility()).map(element => element.innerText.trim());
"""


class Browser(webdriver.Chrome):
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        for flag in _FLAGS:
            options.add_argument(flag)
        super().__init__(options, webdriver.ChromeService(shutil.which("chromedriver")))

    def view(self, width=1440, scheme="light", height=900):
        """Set the window's size in CSS pixels, and the theme that the reader prefers."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        theme = {"name": "prefers-color-scheme", "value": scheme}
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [theme]})

    def errors(self):
        """Return the console's errors since the last call, refused and failed loads among them."""
        return [entry["message"] for entry in self.get_log("browser") if entry["level"] == "SEVERE"]

    def check(self):
        """Assert that there is no console error or broken image, and that the page fits."""
        faults = self.execute_script(_FAULTS) | {"console": self.errors()}
        assert not any(faults.values()), faults

    def open_report(self, run):
        """Open a run's report, and check that it stands alone and is sound."""
        self.get((run / "report.html").as_uri())
        assert not self.execute_script("return performance.getEntriesByType('resource').length")
        self.check()

    def texts(self, selector):
        """Return the text of each visible element that a CSS selector finds."""
        return self.execute_script(_TEXTS, selector)

    def press(self, *keys):
        """Type keys, such as ``Keys.TAB``, wherever the focus is."""
        webdriver.ActionChains(self, duration=0).send_keys(*keys).perform()
