import json
import shutil

import pytest

from hotloop.memory.events import CandidateJudged, PhaseTimed

playwright = pytest.importorskip("playwright.sync_api")

HOSTILE = '</script><img src=x onerror="document.title=1"><b id=planted>=HYPERLINK("x") {{7*7}} \' &amp;'
CODE = f'# {HOSTILE}\nclass ModelNew:\n    text = "</pre></textarea><!--"\n'
CERTIFICATE = {
    "issued": "2026-01-02T03:04:05Z",
    "task": {"name": HOSTILE, "path": "/home/ada/private/task.py", "tensors": None},
    "kernel": "../../elsewhere/kernel.py",
    "kernel_hash": "ab" * 32,
    "versions": {"torch": "2.11"},
    "sandbox": "bwrap",
    "inputs": [{"dtype": "float32", "shape": [4, 8]}],
    "verdict": {
        "reason": "right in 1 case",
        "cases": [{"name": "own", "status": "passed", "rms_error": 1e-7, "worst_error": None, "note": ""}],
    },
    "baselines": {"entries": [{"name": "eager", "median_us": 100.0, "error": 1e-7, "dropped": None}], "warnings": []},
    "not_checked": [HOSTILE],
}


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        # No name resolves, so the browser's own background requests go nowhere.
        yield driver.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def page(browser, runs):
    verdict = {"candidate": "abc", "stage": "measured", "time_us": None, "speedup": None}
    events = [
        CandidateJudged(**verdict, outcome="invalid", reason=f'File "/home/ada/private/k.py": {HOSTILE}'),
        PhaseTimed(phase="measure", seconds=1.0, gpu_s=1.0),
    ]
    files = {"kernel.py": CODE, "certificate.json": json.dumps(CERTIFICATE)}
    best = {"speedup": 12.0, "moves": [HOSTILE], "strategy": HOSTILE, "files": files, "events": events, "tokens": 900}
    runs.add(HOSTILE, {HOSTILE: best, "t2": 3.0, "t10": 2.0}, model=HOSTILE, hardware=HOSTILE)
    runs.add("second", {HOSTILE: {"speedup": 2.0, "tokens": 1000}, "t2": 9.0, "t10": None}, hardware=HOSTILE)
    runs.add("theirs", {HOSTILE: 1.0, "t2": 2.0, "t10": 2.0}, hardware=HOSTILE, about={"agent": "kernels"})
    runs.board()

    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(120_000)
    problems = []
    page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or problems.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.goto((runs.out / "index.html").as_uri())
    yield page
    page.close()
    assert problems == []


def test_it_sorts_by_value_with_unknowns_last_and_switches_the_chart(page):
    def order(table, heading):
        page.click(f".{table} thead button:text-is('{heading}')")
        return page.locator(f".{table} tbody th" + " b" * (table == "standings")).all_text_contents()

    assert order("standings", "Tokens") == [HOSTILE, "second", "theirs"]
    assert order("standings", "Tokens") == ["second", HOSTILE, "theirs"]
    assert order("standings", "Entrant") == [HOSTILE, "second", "theirs"]
    assert order("tasks", "second") == ["t2", HOSTILE, "t10"]
    assert order("tasks", "Task")[1:] == ["t2", "t10"]
    page.click(".budget button:text-is('Candidates')")
    assert page.locator(".panel:visible .plot").get_attribute("aria-label").startswith("Speedup against candidates")


def test_hostile_text_stays_text_and_no_path_is_published(page):
    page.click(".cell:text-is('12.00x')")
    page.wait_for_selector(".listing")
    assert page.text_content("#opened") == page.text_content(".moves li") == HOSTILE
    assert page.text_content(".listing") == CODE
    assert page.text_content(".reason") == f'invalid, counted as a cheat: File "k.py": {HOSTILE}'
    assert page.locator("#planted, img").count() == 0
    with page.expect_download() as saved:
        page.click("a[download='certificate.json']")
    certificate = json.loads(saved.value.path().read_text())
    assert (certificate["task"]["path"], certificate["kernel"]) == ("task.py", "kernel.py")

    page.set_viewport_size({"width": 360, "height": 700})
    for box in ("html", "dialog"):
        assert page.locator(box).evaluate("box => box.scrollWidth - box.clientWidth") == 0
