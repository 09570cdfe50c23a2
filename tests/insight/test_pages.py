"""The HTML report and the dashboard, in a real browser."""

import json
import os
import shutil
import subprocess
import time
import urllib.error
import urllib.request
from unittest import mock
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from rig import PATIENCE_S, need
from traffic import DAY, Shape, Traffic, config_of

HOSTILE = "</code></title><img src=x onerror=\"document.title='owned'\">{{7*7}}\x1b[2J\u202e" + "w" * 80
SHOWN = HOSTILE.encode("unicode_escape").decode()

expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    need(chromium := shutil.which("chromium"), "chromium is not installed")
    env = {"HOME": str(tmp_path_factory.mktemp("browser")), "PATH": "/usr/bin:/bin"}
    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with mock.patch.dict(os.environ, env, clear=True):
        playwright = sync_playwright().start()
    yield playwright.chromium.launch(executable_path=chromium, args=[loopback_only])
    playwright.stop()


@pytest.fixture
def page(browser):
    """It is a phone's size, and notes each request and each complaint of the browser's."""
    with browser.new_context(viewport={"width": 360, "height": 740}) as context:
        page = context.new_page()
        page.asked, page.complaints = [], []
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("console", lambda message: page.complaints.append(message.text))
        page.on("pageerror", lambda error: page.complaints.append(error))
        yield page


def open_report(page, rig, *flags):
    path = rig.root / "report.html"
    done = rig.cli("report", "--html", path, *flags)
    assert done.returncode == 0, done.stderr
    assert path.stat().st_mode & 0o777 == 0o600
    page.asked.clear()
    page.goto(path.as_uri())
    assert (page.asked, page.complaints) == ([path.as_uri()], [])
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    return page.inner_text("main")


def start_dashboard(rig):
    dashboard = rig.spawn("dashboard", "--json", stdout=subprocess.PIPE)
    return dashboard, json.loads(dashboard.stdout.readline())["url"]


def status_of(url, method="GET", **headers):
    request = urllib.request.Request(url, None, {k.replace("_", "-"): v for k, v in headers.items()}, method=method)
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE_S).status
    except urllib.error.HTTPError as error:
        return error.code


def test_an_empty_report_says_so(page, rig):
    assert "Nothing to report yet" in open_report(page, rig)


@pytest.mark.parametrize("days", [1, 30])
def test_a_report_is_one_file_that_fits_a_phone_in_light_and_dark(page, rig, days):
    rig.config('quiet_hours = {from = "02:00", to = "04:00", on_breach = "warn"}\nrun = {unit = "declared"}')
    Traffic(config_of(rig), Shape(runs_an_hour=4), seed=1, start=time.time() - days * DAY).write(time.time())
    open_report(page, rig)
    report = rig.json("report")
    assert page.inner_text(".tiles dd") == f"{report['totals']['actions']:,}"
    for chart in ("usage", "activity", "lengths", "gaps"):
        assert page.locator(f"svg.{chart} .series").first.is_visible()
    assert page.locator("svg.activity .quiet").count() == 2 * len(report["activity"])
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_a_lock_is_explained_and_the_agents_text_stays_text(page, rig):
    rig.run(f"""
        ask, text = connect(), {HOSTILE!r}
        run = ask(op="begin", name=text)["run"]
        ask(op="done", id=ask(op="turn", model=text, run=run)["id"], tokens=5, usd=0.1)
        ask(op="done", id=ask(op="act", kind=text, args={{"url": text}}, run=run)["id"], result=text, error=True)
        ask(op="observe", signal="lockout", detail=text)
    """)
    for flags in ([], ["--run", rig.records("act")[0]["run"]]):
        assert SHOWN in open_report(page, rig, *flags)
        assert page.locator("img, script").count() == 0
        terminal = rig.cli("report", *flags).stdout
        assert SHOWN in terminal
        assert terminal.replace("\n", "").isprintable()
    open_report(page, rig)
    assert page.title().startswith("LOCKED")
    assert "killcord resume" in page.inner_text("#lock")


def test_the_dashboard_keeps_up_and_says_when_it_cannot(page, rig):
    rig.start()
    dashboard, url = start_dashboard(rig)
    page.goto(url)
    expect(page.locator(".badge")).to_have_text("running")
    rig.connect().act(HOSTILE)
    rig.cli("trip")
    expect(page.locator(".badge")).to_have_text("locked")
    assert page.inner_text(".tiles dd") == "1"
    assert SHOWN in page.inner_text("#trips")
    assert page.locator("img").count() == 0
    page.click("nav >> text=1h")
    page.click("#trips a")
    expect(page.locator(".steps")).to_contain_text(SHOWN)
    assert page.complaints == []
    assert all(asked.startswith(url) for asked in page.asked)
    dashboard.terminate()
    expect(page.locator("#stale")).to_be_visible()


def test_the_dashboard_is_closed_to_other_users_and_changes_nothing(rig):
    _, url = start_dashboard(rig)
    parts = urlsplit(url)
    assert parts.hostname == "127.0.0.1"
    assert status_of(url) == status_of(url.rstrip("/")) == 200
    assert status_of(f"http://{parts.netloc}/") == status_of(f"{url[:-2]}/") == 403
    assert status_of(url, Host="elsewhere.example") == status_of(url, Origin="http://elsewhere.example") == 403
    assert status_of(url, "POST") == 405
    assert (status_of(f"{url}?period=x"), status_of(f"{url}run?id=x")) == (400, 404)
    assert not rig.state.exists()


def test_another_page_cannot_read_or_frame_the_dashboard_even_with_its_address(page, rig):
    _, url = start_dashboard(rig)
    other = rig.root / "other.html"
    other.write_text(f'<iframe src="{url}"></iframe>')
    page.goto(other.as_uri())
    assert "Nothing to report" not in page.frames[1].content()
    assert page.evaluate("url => fetch(url).then(reply => reply.text(), () => 'refused')", url) == "refused"
    page.goto(url)
    assert "Nothing to report" in page.content()
