"""Locates pretrained ImageNet weights, and downloads them on first use. Imports no back end."""

from pathlib import Path

from ..core.errors import ModelError
from ..data.download import DownloadSource, download_file

_HUB_FILE_NAME = "model.safetensors"
PINNED_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
"""The commit of each default repository. Any other repository is read at its main branch."""
_INCEPTION_SOURCE = DownloadSource(
    "https://storage.googleapis.com/tensorflow/keras-applications/inception_v3/"
    "inception_v3_weights_tf_dim_ordering_tf_kernels.h5",
    digest="9a0d58056eeedaa3f26cb7ebd46da564",
    algorithm="md5",
)
"""Keras publishes only an MD5 digest of this file."""


def get_pretrained_file(name: str, repository: str | None, data_dir: Path, download: bool) -> Path:
    """Return the path of a pretrained model's weight file.

    A file in `<data_dir>/pretrained` takes precedence over the Hugging Face cache and over a download.

    Args:
        name: Name of the model, such as "resnet18".
        repository: Its Hugging Face repository, or None for InceptionV3, which Keras hosts.
        data_dir: The data directory.
        download: Whether a missing file may be downloaded.

    Raises:
        UnmaskError: The file is missing and cannot be downloaded.
    """
    suffix = "safetensors" if repository else "h5"
    local_path = data_dir / "pretrained" / f"{name}.{suffix}"
    if local_path.exists():
        return local_path
    if repository is None:
        download_file([_INCEPTION_SOURCE], local_path, is_enabled=download)
        return local_path

    # Deferred: the import is slow, and most commands use no pretrained model.
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision = PINNED_REVISIONS.get(repository)
    try:
        cached_path = try_to_load_from_cache(repository, _HUB_FILE_NAME, revision=revision)
        if isinstance(cached_path, str):
            return Path(cached_path)
        return Path(
            hf_hub_download(repository, _HUB_FILE_NAME, revision=revision, local_files_only=not download)
        )
    except Exception as error:
        # The errors of the client and of its HTTP library, which depends on its version, share no base class.
        reason = f"could not be downloaded ({type(error).__name__})" if download else "download=false"
        raise ModelError(
            f"The weights of model={name} are not cached and {reason}. Download "
            f"{_HUB_FILE_NAME} from the Hugging Face repository {repository}, and save it as {local_path}."
        ) from error
