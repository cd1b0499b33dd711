import huggingface_hub
import pytest
import yaml

from support.paths import ROOT
from unmask.core.errors import ModelError, UnmaskError
from unmask.models.hub import PINNED_REVISIONS, get_pretrained_file


def test_get_pretrained_file_prefers_data_directory(tmp_path):
    path = tmp_path / "pretrained" / "resnet18.safetensors"
    path.parent.mkdir()
    path.touch()
    assert get_pretrained_file("resnet18", "timm/resnet18.a1_in1k", tmp_path, download=False) == path


@pytest.mark.parametrize(
    ("name", "repository", "file_name"),
    [("inception_v3", None, "inception_v3.h5"), ("uncached", "example/uncached", "uncached.safetensors")],
)
def test_get_pretrained_file_names_destination_when_downloads_are_disabled(
    tmp_path, name, repository, file_name
):
    with pytest.raises(UnmaskError) as error:
        get_pretrained_file(name, repository, tmp_path, download=False)
    assert str(tmp_path / "pretrained" / file_name) in str(error.value)


def test_get_pretrained_file_translates_transport_errors(tmp_path, monkeypatch):
    class ProxyError(Exception):
        """Like the HTTP library's errors, this is not an OSError."""

    def fail_download(*arguments, **options):
        raise ProxyError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(ModelError, match="ProxyError"):
        get_pretrained_file("uncached", "example/uncached", tmp_path, download=True)


def test_get_pretrained_file_names_an_invalid_repository(tmp_path):
    with pytest.raises(ModelError, match="a/b/c"):
        get_pretrained_file("resnet18", "a/b/c", tmp_path, download=False)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_get_pretrained_file_uses_the_pinned_revision_after_main_has_moved(tmp_path, monkeypatch, name):
    repository = yaml.safe_load((ROOT / "configs" / "model" / f"{name}.yaml").read_text())["repository"]
    cache = tmp_path / f"models--{repository.replace('/', '--')}"
    newer_revision = "0" * 40
    for revision in (PINNED_REVISIONS[repository], newer_revision):
        (cache / "snapshots" / revision).mkdir(parents=True)
        (cache / "snapshots" / revision / "model.safetensors").write_text(revision)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(newer_revision)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    path = get_pretrained_file(name, repository, tmp_path, download=False)
    assert path.read_text() == PINNED_REVISIONS[repository]
