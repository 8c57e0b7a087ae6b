"""The report of a running run, opened from disk in Chromium."""

import os
import shutil
from pathlib import Path

import kit
import pytest
from selenium import webdriver
from selenium.webdriver.support.ui import Select, WebDriverWait

import rlhf
from rlhf.reporting.html import write_report
from rlhf.reporting.run_folder import RunFolder

HOSTILE = "</p></script><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("install Chromium and its driver")
    options = webdriver.ChromeOptions()
    quiet = [
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
        "disable-quic",
        "no-first-run",
    ]
    for flag in ["headless", "disable-gpu", "window-size=1000,700", *quiet, *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


def publish(iterations, is_live=True):
    """Writes a run of two data sets. Its page grows above the rollouts too, as when the first chart appears."""
    (folder := RunFolder("run")).path.mkdir(exist_ok=True)
    apart = {f"reward/datasets/set{number}": 0.5 for number in range(8 * iterations)}
    kit.write_lines(folder.metrics, [{"step": 0, "iteration": 0} | apart])
    rows = [
        {"iteration": iteration, "group": group, "dataset": name, "reward": reward, "parts": {}, "finished": True}
        | {"messages": [{"role": "user", "content": f"Ask {name}"}, {"role": "assistant", "content": text}]}
        for iteration in range(1, iterations + 1)
        for group, name in enumerate(["math", 'co"de'] * 6)
        for reward, text in [(1, f"Right {iteration}"), (0.25, "Naïve\n" * 40), (None, HOSTILE)]
    ]
    kit.write_lines(folder.rollouts, rows)
    write_report([folder], folder.report, is_live=is_live)
    return folder.report.absolute().as_uri()


def shown(browser):
    visible = "[...document.querySelectorAll('article')].filter(each => each.checkVisibility())"
    return browser.execute_script(f"return {visible}.map(each => each.querySelector('p').textContent.split('\\n')[0])")


def wait_for_reload(browser):
    """Moves the page's clock on, so that the test need not wait ten seconds."""
    browser.execute_script("window.isOld = true; const now = Date.now; Date.now = () => now() + 60000")
    WebDriverWait(browser, 20, 0.05).until(
        lambda _: browser.execute_script("return !window.isOld && document.readyState == 'complete'")
    )


def test_rollouts_are_filtered_by_data_set_score_and_text(browser):
    browser.get(publish(3, is_live=False))
    assert len(shown(browser)) == 36
    Select(browser.find_element("name", "dataset")).select_by_visible_text('co"de')
    assert len(shown(browser)) == 3 * 18
    browser.find_element("name", "least").send_keys("0")
    browser.find_element("name", "most").send_keys("0.25")
    assert shown(browser) == ["Naïve"] * 18
    browser.find_element("name", "most").clear()
    browser.find_element("name", "text").send_keys("rIGHT 2")
    assert shown(browser) == ["Right 2"] * 6 and browser.find_element("tag name", "output").text == "6 of 108 match"
    assert browser.title == "run" and not browser.get_log("browser")


def test_an_open_page_keeps_itself_fresh_and_keeps_the_readers_place(browser):
    browser.get(publish(2))
    browser.find_element("tag name", "summary").click()
    read = "document.querySelectorAll('#run1-2 article')[19]"
    browser.execute_script(f"{read}.scrollIntoView(); scrollBy(0, -70); {read}.querySelector('p').scrollTop = 99")
    place = f"return [Math.round({read}.getBoundingClientRect().top), {read}.querySelector('p').scrollTop]"
    assert browser.execute_script(place) == [70, 99]
    for iterations in (3, 4):
        publish(iterations)
        wait_for_reload(browser)
        assert len(browser.find_elements("css selector", "nav a")) == iterations
        assert browser.execute_script(place) == [70, 99] and browser.find_elements("css selector", "details[open]")
    browser.find_element("link text", "4").click()
    assert shown(browser)[0] == "Right 4"

    browser.find_element("name", "text").send_keys("Righ")
    publish(5, is_live=False)
    wait_for_reload(browser)
    browser.switch_to.active_element.send_keys("t 5")
    assert shown(browser) == ["Right 5"] * 12
    assert not browser.find_elements("css selector", "body[data-live]") and not browser.get_log("browser")


def test_a_run_rewrites_its_report_as_it_goes(recipe, monkeypatch):
    monkeypatch.setattr("rlhf.reporting.reporter._REPORT_SECONDS", 0)
    monkeypatch.setattr("rlhf.reporting.reporter._REPORT_SHARE", 1e9)
    pages = []

    def look(event):
        pages.extend(path.read_text() for path in Path("run").glob("report.html"))

    rlhf.train(recipe(rl__iterations=3), callbacks=look)
    look(None)
    assert [(page.count("<section"), "<body data-live" in page) for page in pages] == [
        *[(count, True) for count in range(3)],
        (3, False),
    ]
