import hashlib
import os
import stat
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
import yaml

from support.paths import ROOT
from unmask.data import cifar10, download
from unmask.data.catalog import SAMPLES, DatasetLoader
from unmask.data.download import DownloadError, DownloadSource, download_file

pytestmark = pytest.mark.usefixtures("delays")

CONTENT = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()
TRANSIENT_FAILURES = [
    ("cut", "closed before the end"),
    ("stall", "stalled for"),
    ("silence", "stalled for"),
    ("trickle", "stalled at"),
    ((429, {}), "HTTP 429"),
    ((503, {}), "HTTP 503"),
]


@pytest.fixture
def source(server):
    server.files["/file"] = CONTENT
    return DownloadSource(f"{server.url}/file", SHA256)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "file"


def shorten_limits(monkeypatch, behavior):
    """Shorten only the limit that `behavior` exceeds, so that a slow machine exceeds no other."""
    if behavior == "trickle":
        monkeypatch.setattr(download, "THROUGHPUT_WINDOW_SECONDS", 0.1)
    elif behavior in ("stall", "silence"):
        monkeypatch.setattr(download, "READ_TIMEOUT_SECONDS", 0.25)


@pytest.mark.parametrize("behavior", [behavior for behavior, _ in TRANSIENT_FAILURES], ids=str)
def test_download_file_retries_a_transient_failure(server, source, path, monkeypatch, behavior):
    shorten_limits(monkeypatch, behavior)
    server.script = [behavior]
    download_file([source], path, is_enabled=True)
    assert path.read_bytes() == CONTENT
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("behavior", "expected_message"), TRANSIENT_FAILURES, ids=str)
def test_download_file_names_a_persistent_failure(
    server, source, path, monkeypatch, behavior, expected_message
):
    shorten_limits(monkeypatch, behavior)
    server.script = [behavior] * 4
    with pytest.raises(DownloadError, match=expected_message) as error:
        download_file([source], path, is_enabled=True)
    assert f"save it as {path}" in str(error.value)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("behavior", "expected_message"),
    [
        ("wrong_bytes", "fails its checksum"),
        ((404, {}), "HTTP 404"),
        ((429, {"Retry-After": 3600}), "retry after 3600 s"),
    ],
)
def test_download_file_does_not_retry_a_permanent_failure(server, source, path, behavior, expected_message):
    server.script = [behavior]
    with pytest.raises(DownloadError, match=expected_message):
        download_file([source], path, is_enabled=True)
    assert len(server.requests) == 1
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("script", "expected_delays"),
    [([(503, {})] * 3, [1, 2, 4]), ([(429, {"Retry-After": 17}), (429, {})], [17, 60])],
)
def test_download_file_backs_off(server, source, path, delays, script, expected_delays):
    server.script = list(script)
    download_file([source], path, is_enabled=True)
    assert delays == expected_delays


def test_download_file_reads_retry_after_as_a_date(server, source, path):
    server.script = [
        (503, {"Retry-After": format_datetime(datetime.now(UTC) + timedelta(days=1), usegmt=True)})
    ]
    with pytest.raises(DownloadError, match=r"retry after 8\d{4} s"):
        download_file([source], path, is_enabled=True)


@pytest.mark.parametrize("behavior", ["trickle", "wrong_bytes", (503, {})], ids=str)
def test_download_file_uses_the_mirror_with_its_own_digest(
    server, source, path, monkeypatch, delays, behavior
):
    shorten_limits(monkeypatch, behavior)
    server.script = [behavior]
    server.files["/mirror"] = b"repacked"
    mirror = DownloadSource(f"{server.url}/mirror", hashlib.sha1(b"repacked").hexdigest(), "sha1")
    download_file([source, mirror], path, is_enabled=True)
    assert path.read_bytes() == b"repacked"
    assert not delays


def test_download_file_returns_to_a_slow_source_if_the_mirror_fails(server, source, path, monkeypatch):
    monkeypatch.setattr(download, "THROUGHPUT_WINDOW_SECONDS", 1e-9)
    monkeypatch.setattr(download, "MIRROR_BYTES_PER_SECOND", float("inf"))
    monkeypatch.setattr(download, "MIN_BYTES_PER_SECOND", 0)
    download_file([source, DownloadSource(f"{server.url}/missing")], path, is_enabled=True)
    assert server.requests == ["/file", "/missing", "/file"]
    assert path.read_bytes() == CONTENT


def test_download_file_does_not_repeat_a_recent_failure(server, source, path):
    server.script = [(404, {})]
    for _ in range(2):
        with pytest.raises(DownloadError, match="HTTP 404"):
            download_file([source], path, is_enabled=True)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o002, 0o664)])
def test_download_file_permissions_follow_the_umask(source, path, umask, expected_mode):
    previous_umask = os.umask(umask)
    try:
        download_file([source], path, is_enabled=True)
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(path.stat().st_mode) == expected_mode


def test_download_file_names_an_unwritable_directory(source, path):
    path.parent.write_text("a file")
    with pytest.raises(DownloadError, match="Set data_dir"):
        download_file([source], path, is_enabled=True)


def test_download_file_sends_no_request_when_disabled(server, source, path):
    with pytest.raises(DownloadError, match="download=false"):
        download_file([source], path, is_enabled=False)
    assert not server.requests


@pytest.fixture
def cifar_loader(server, tmp_path, cifar_archive):
    server.files["/cifar"] = cifar_archive
    settings = {
        "name": "cifar10",
        "url": f"{server.url}/cifar",
        "sha256": hashlib.sha256(cifar_archive).hexdigest(),
    }
    return DatasetLoader(settings, tmp_path / "data", download=True)


def test_command_downloads_cifar10_once(cli, server, cifar_loader):
    settings = cifar_loader.dataset_settings
    overrides = [f"dataset.url={settings['url']}", f"dataset.sha256='{settings['sha256']}'", "download=true"]
    for seed in (0, 1):
        cli("dataset=cifar10", "attack=none", "n=40", f"seed={seed}", *overrides)
    assert len(server.requests) == 1
    assert (cli.read_summary()["clean_accuracy"] > 0.8).all()


@pytest.mark.parametrize("behavior", ["cut", "wrong_bytes"])
def test_select_falls_back_to_the_samples_after_a_failed_download(server, cifar_loader, behavior):
    server.script = [behavior] * 4
    subset = cifar_loader.select(n=None, default_n=500, seed=0)
    assert subset.is_fallback
    assert len(subset.images) == 20
    assert not list(cifar_loader.data_dir.iterdir())


def test_select_downloads_cifar10_from_the_mirror_of_its_url(server, cifar_loader, monkeypatch):
    server.files["/mirror"] = server.files.pop("/cifar")
    monkeypatch.setitem(cifar10.MIRRORS, f"{server.url}/cifar", DownloadSource(f"{server.url}/mirror"))
    subset = cifar_loader.select(n=None, default_n=500, seed=0)
    assert not subset.is_fallback
    assert len(subset.images) == 500


def test_default_cifar10_url_has_a_mirror():
    settings = yaml.safe_load((ROOT / "configs" / "dataset" / "cifar10.yaml").read_text())
    assert settings["url"] in cifar10.MIRRORS


@pytest.fixture
def nips_loader(server, tmp_path):
    server.files["/list.csv"] = b"ImageId,TrueLabel\na,1\nb,306\nc,1000\n"
    for name in "abc":
        server.files[f"/{name}.png"] = (SAMPLES / "cat.jpg").read_bytes()
    settings = {"name": "nips17", "url": f"{server.url}/list.csv", "images_url": f"{server.url}/", "size": 8}
    return DatasetLoader(settings, tmp_path, download=True)


def test_select_retries_after_a_rate_limit_on_nips17(server, nips_loader, delays):
    server.script = ["serve", "serve", (429, {"Retry-After": 30})]
    images = nips_loader.select(n=3, default_n=8, seed=0).images
    assert delays == [30]
    assert images.labels.tolist() == [0, 305, 999]
    assert images.to_array().shape == (3, 8, 8, 3)


@pytest.mark.parametrize("failures", [[(429, {})] * 4, ["wrong_bytes"]], ids=["rate_limit", "wrong_bytes"])
def test_select_keeps_the_nips17_images_before_a_failure(server, nips_loader, tmp_path, failures):
    server.script = ["serve", "serve", *failures]
    with pytest.raises(DownloadError, match="first 1 of 3 images are saved"):
        nips_loader.select(n=3, default_n=8, seed=0)
    assert os.listdir(tmp_path / "nips17" / "images") == ["a.png"]


def test_select_discards_a_wrong_nips17_table(server, nips_loader, tmp_path):
    server.script = ["wrong_bytes"]
    with pytest.raises(DownloadError, match="not the expected type"):
        nips_loader.select(n=3, default_n=8, seed=0)
    assert not os.listdir(tmp_path / "nips17")
