import requests
from selenium.webdriver.support.wait import WebDriverWait

from dkt.runtime.dashboard import Gate, add_page
from dkt.runtime.stage import Stage, Unit
from dkt.runtime.workers import local_cluster

# Bokeh draws inside shadow roots, which a page's own text leaves out.
VISIBLE_TEXT = """
const read = node => node.nodeType == Node.TEXT_NODE ? node.data
    : ["SCRIPT", "STYLE"].includes(node.tagName) ? ""
    : [...(node.shadowRoot ?? node).childNodes].map(read).join(" ");
return read(document.body);
"""
CURVES = """
return [...Bokeh.documents[0].all_models].find(model => model.data?.colour).data;
"""


def test_the_page_follows_the_stages_live(tmp_path, browser):
    def wait_for(text):
        WebDriverWait(browser, 300).until(lambda _: text in browser.execute_script(VISIBLE_TEXT))

    with local_cluster(1) as client:
        add_page(client)
        add_page(client)
        browser.get(client.cluster.scheduler.plugins[Gate.name].link)
        browser.get(client.dashboard_link)
        (link,) = browser.find_elements("link text", "Dkt")
        link.click()
        wait_for("No stage has started yet")

        with Stage("parse <b>cars</b>", tmp_path / "parse", None, noun="frames") as stage:
            units = [Unit(str(i), range(10), i) for i in range(4)]
            stage.map(lambda frames: {}, units, tally=lambda part: {"boxes": 7})
        for text in ("parse <b>cars</b>", "40/40 frames", "boxes 28"):
            wait_for(text)

        with Stage("train", tmp_path / "train", None, noun="rounds", total=5) as stage:
            for epoch, error in enumerate([60, 45.5], start=1):
                stage.step(epoch, dict)
                stage.report(epoch=epoch, validation_error=error)
                wait_for(f"{epoch}/5 rounds")
            wait_for("left, epoch 2, validation error 45.5")
            curves = WebDriverWait(browser, 300).until(
                lambda _: (data := browser.execute_script(CURVES))["x"] == [[1, 2]] and data
            )
        assert (curves["name"], curves["y"]) == (["train: validation error"], [[60, 45.5]])


def test_the_dashboard_opens_with_its_token_alone():
    with local_cluster(1) as client, requests.Session() as visitor:
        add_page(client)
        gate = client.cluster.scheduler.plugins[Gate.name]
        visitor.trust_env = False

        def statuses():
            pages = ("", "status", "dkt?token=guéss", "info/main/logs.html", "json/identity.json")
            return {visitor.get(f"http://{gate.address}/{page}").status_code for page in pages}

        assert statuses() == {403}
        assert visitor.get(gate.link).url == f"http://{gate.address}/dkt"
        assert statuses() == {200}
