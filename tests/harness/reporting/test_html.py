import shutil

import numpy as np
import pytest

from support.paths import ROOT

MARKUP_FILE_NAME = "<script>alert(1)<b>$a_b&c%$.npz"


@pytest.fixture
def report_path(cli, tmp_path, digits):
    """The report of a stored audit and of a sweep on a file whose name contains markup."""
    (audit_path,) = (ROOT / "tests" / "stored").glob("*/audit.json")
    shutil.copytree(audit_path.parent, cli.out / audit_path.parent.name)
    data_path = tmp_path / MARKUP_FILE_NAME
    np.savez(data_path, x=digits.pixels, y=digits.labels)
    cli("-m", "attack=fgsm", "epsilon=0.1,0.2", "dataset=npz", f"dataset.path={data_path}", "n=5")
    return cli.out / "report.html"


def test_report_escapes_user_text_and_omits_images_of_changed_data(cli, report_path, tmp_path, digits):
    page = report_path.read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert page.count('alt="Adversarial image') == 2 + 4 + 4
    plot_names = sorted(path.name for path in (cli.out / "plots").iterdir())
    stems = ["accuracy-1", "steps-1", "steps-2"]
    assert plot_names == [f"{stem}.{suffix}" for stem in stems for suffix in ("pdf", "png")]
    assert (cli.out / "plots" / "steps-1.pdf").read_bytes().startswith(b"%PDF")
    assert r"\$a\_b\&c\%\$.npz" in (cli.out / "summary.tex").read_text(encoding="utf-8")
    top = page.partition("<h2>")[0]
    assert "The gradients are masked." in top
    assert "<dt>Clean accuracy</dt><dd>100.0%</dd>" in top
    assert "the model compact with the defense bit_depth (bits=3) on 2 images of mnist" in page
    np.savez(tmp_path / MARKUP_FILE_NAME, x=255 - digits.pixels, y=digits.labels)
    cli("task=report")
    page = report_path.read_text(encoding="utf-8")
    assert page.count('alt="Adversarial image') == 2
    assert "Runs without example images: 2." in page


def test_report_rejects_directory_without_runs(cli):
    assert "no finished run" in cli.expect_error("task=report")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_report_renders_offline_on_phone_and_in_print(report_path):
    playwright = pytest.importorskip("playwright.sync_api")
    unexpected_events = []

    def record_event(event):
        unexpected_events.append(event)

    def record_network_request(request):
        if not request.url.startswith(("file:", "data:")):
            record_event(request)

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 375, "height": 700})
        for event_name in ("console", "pageerror", "dialog"):
            page.on(event_name, record_event)
        page.on("request", record_network_request)
        page.goto(report_path.as_uri())
        assert MARKUP_FILE_NAME in page.inner_text("table")
        headings = ["Runs", "Audits", "Plots", "Images", "Accuracy by class", "Methods"]
        assert page.locator("h2").all_inner_texts() == headings
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 33
        assert page.locator(".pixels").first.bounding_box()["width"] > 100
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.set_viewport_size({"width": 720, "height": 1000})
        page.emulate_media(media="print")
        assert page.evaluate("document.documentElement.scrollWidth") <= 720
    assert not unexpected_events
