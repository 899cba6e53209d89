"""The page of `inspect --html`, in a real browser."""

import shutil
from pathlib import Path

import pytest

NAME = "</title></pre><img src=x onerror='document.title=1'>&amp;"
MODEL = f"""
    g (float[8,8] "{NAME}") => (float[8,8] y) {{
        "{NAME}1" = MatMul("{NAME}", "{NAME}")
        second = MatMul("{NAME}1", "{NAME}1")
        third = MatMul(second, second)
        y = MatMul(third, "{NAME}1")
    }}
"""


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        yield browser.new_page(offline=True)
        browser.close()


def test_the_page_shows_the_plan(edgefuse, write_model, page):
    report = edgefuse.json("inspect", write_model(MODEL), "-b", "cpu", "--html", "plan.html")
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    address = Path("plan.html").resolve().as_uri()
    page.goto(address)

    assert page.locator("img").count() == 0
    assert NAME in page.inner_text("header")
    assert page.locator("#graph .kernel").count() == len(report["kernels"]) == 4
    # The input, three links of the chain, the tensor that is read again, and the output.
    assert page.locator("#graph .edge").count() == 6

    page.click('#graph [data-kernel="2"]')
    shown = page.locator("article:visible")
    assert shown.get_attribute("data-kernel") == "2"
    assert "third" in shown.locator("table").inner_text()
    assert "define" in shown.locator("pre").inner_text()
    stored = [t for t in report["tensors"] if t["role"] == "auxiliary" and t["parent"] is None]
    assert page.locator(".tensor").count() == len(stored)
    live = [t for t in stored if t["lifetime"][0] <= 2 <= t["lifetime"][1]]
    assert page.locator(".tensor.live").count() == len(live) >= 3
    page.keyboard.press("ArrowRight")
    assert shown.get_attribute("data-kernel") == "3"

    assert (problems, requests) == ([], [address])
