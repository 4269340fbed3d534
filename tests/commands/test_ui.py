"""`orchestrator ui` and the links that runs print, checked in Chromium."""

import json
import os
import shutil
import signal
import socket

import psutil
import pytest

import orchestrator
from support.commands import find_free_port, run_cli, start_cli, wait_until
from support.processes import ProcessTracker

CHROMIUM = shutil.which("chromium")


@pytest.mark.ray
@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_sweep_links_open_trials_and_curves(fresh_home):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    name = "<b>bold</b>"
    sweep = orchestrator.sweep(["train.epochs=3", "seed=1,2", f"name={name}"], quiet=True)
    tracker, port = ProcessTracker(), find_free_port()
    with (
        start_cli("ui", "--port", port, "--json", env=tracker.environment) as ui,
        sync_playwright() as playwright,
    ):
        try:
            url = json.loads(ui.stdout.readline())["url"]
            listening_addresses = [
                connection.laddr
                for process in tracker.list_processes()
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            ]
            assert set(listening_addresses) == {("127.0.0.1", port)}

            page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
            page.goto(url)
            expect(page.get_by_text("1 matching run")).to_be_visible()
            expect(page.get_by_text("best_val_acc")).to_be_visible()
            page.goto(orchestrator.runs(sweep.run_id).trials_link)
            ranked_names = [trial.name for trial in sweep.leaderboard]
            expect(page.get_by_role("link", name=f"{name} #")).to_have_text(ranked_names)
            page.goto(orchestrator.runs(sweep.run_id).link)
            expect(page.get_by_role("link", name=f"{name} #1")).to_be_visible()
            page.get_by_role("link", name=f"{name} #2").click()
            expect(page.get_by_role("heading", name=f"{name} #2")).to_be_visible()
            page.get_by_role("tab", name="Model metrics").click()
            page.get_by_placeholder("Search metric charts").fill("^val_acc")
            expect(page.locator(".scatterlayer .point")).to_have_count(3)
            page.get_by_role("tab", name="Artifacts").click()
            page.get_by_text("pictures").click()
            page.get_by_text("curves.png").click()
            expect(page.get_by_alt_text("pictures/curves.png").first).to_be_visible()
        finally:
            os.killpg(ui.pid, signal.SIGINT)
    assert ui.returncode == 0
    wait_until(lambda: not tracker.list_processes())


def test_ui_rejects_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "is in use" in run_cli("ui", "--port", listener.getsockname()[1], status=2).stderr
