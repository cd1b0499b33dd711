"""A `transformers` image classifier, together with its image processor, as a PyTorch module."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from torch.nn import functional
from transformers import AutoModelForImageClassification
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from ...core.errors import ModelError, require
from .huggingface import ImageGeometry, ModelDescription, parse_geometry

_MAX_CAUSE_LENGTH = 200


def _describe_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:_MAX_CAUSE_LENGTH]


def load_transformers_model(description: ModelDescription) -> torch.nn.Module:
    """Load a classifier from its safetensors files. Code in its directory is never executed.

    Raises:
        ModelError: The model needs remote code, is not an image classifier, or has corrupt files.
    """
    try:
        model, loading_info = AutoModelForImageClassification.from_pretrained(
            description.directory,
            trust_remote_code=False,
            use_safetensors=True,
            local_files_only=True,
            # A configuration may otherwise name an attention kernel to download.
            attn_implementation="eager",
            dtype=torch.float32,
            output_loading_info=True,
        )
    except (OSError, ValueError, KeyError, RuntimeError, ImportError, SafetensorError) as error:
        raise ModelError(
            f"{description.directory} cannot be loaded as a transformers image classifier without running "
            f"its own code ({_describe_error(error)}). Check model.path, or load the model in a function and "
            "set model=torch model.path=file.py:function."
        ) from error
    require(
        not loading_info["missing_keys"],
        f"{description.directory} has no weights for {min(loading_info['missing_keys'], default='')}, so "
        "that layer would be random. Set model.path to a model that was trained for image classification.",
        ModelError,
    )
    return model


def _measure_normalization(processor: Any, size: int) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Return the source channel, the scale and the offset of each channel that `processor` outputs.

    They are measured on uniform images, because some processors also flip channels or normalize twice.
    """
    images = [Image.new("RGB", (size, size), color) for color in ("black", "red", "lime", "blue")]
    pixel_values = processor(images, return_tensors="pt")["pixel_values"]
    black, *primaries = pixel_values[:, :, size // 2, size // 2].numpy()
    responses = np.array(primaries) - black
    return np.abs(responses).argmax(axis=0).tolist(), responses.sum(axis=0), black


class _ImageProcessor(torch.nn.Module):
    """A differentiable equivalent of a `transformers` image processor, for images in [0, 1]."""

    scale: torch.Tensor
    offset: torch.Tensor

    def __init__(self, processor: Any, source: str, *, normalizes: bool) -> None:
        super().__init__()
        settings = {"image_processor_type": type(processor).__name__, **processor.to_dict()}
        self._geometry: ImageGeometry = parse_geometry(settings, source)
        self._normalizes = normalizes
        self._channel_order, scale, offset = _measure_normalization(processor, self._geometry.size)
        self.register_buffer("scale", torch.tensor(scale).view(-1, 1, 1))
        self.register_buffer("offset", torch.tensor(offset).view(-1, 1, 1))

    def _resize_and_crop(self, x: torch.Tensor) -> torch.Tensor:
        geometry = self._geometry
        sides = x.shape[2:]
        if geometry.preserves_aspect_ratio:
            resized_shape = [geometry.resized_size * side // min(sides) for side in sides]
        else:
            resized_shape = [geometry.resized_size, geometry.resized_size]
        mode = "bilinear" if geometry.resample == Image.Resampling.BILINEAR else "bicubic"
        x = functional.interpolate(x, resized_shape, mode=mode, antialias=True)
        top, left = ((side - geometry.size) // 2 for side in resized_shape)
        return x[:, :, top : top + geometry.size, left : left + geometry.size]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[2:] != (self._geometry.size, self._geometry.size):
            x = self._resize_and_crop(x)
        if x.shape[1] == 1:
            x = x.expand(-1, len(self._channel_order), -1, -1)
        if self._channel_order != sorted(self._channel_order):
            x = x[:, self._channel_order]
        return x * self.scale + self.offset if self._normalizes else x


class _TransformersClassifier(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, processor: torch.nn.Module) -> None:
        super().__init__()
        self.processor = processor
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        outputs = self.model(pixel_values=self.processor(x).to(x.dtype), return_dict=True)
        require(
            "logits" in outputs,
            f"{type(self.model).__name__} returns no logits. Load it with AutoModelForImageClassification.",
            ModelError,
        )
        return outputs.logits


def _load_processor(source: str) -> Any:
    try:
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False, local_files_only=True)
    except OSError:
        # Loading the model has not cached the processor's file.
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False)


def attach_image_processor(model: Any, *, normalizes: bool) -> torch.nn.Module:
    """Return a module from images (N, C, H, W) of any size to the logits of a `transformers` classifier.

    Images that do not have the model's input size are resized and cropped as its processor specifies.

    Args:
        model: The classifier. One that was not loaded with `from_pretrained` has no processor.
        normalizes: Apply the processor's normalization. False if the user has stated another.

    Raises:
        ModelError: The normalization is needed, but the processor cannot be loaded.
    """
    source = model.name_or_path
    if not source:
        return _TransformersClassifier(model, torch.nn.Identity())
    try:
        processor = _load_processor(source)
    except (OSError, ValueError, ImportError) as error:
        if not normalizes:
            return _TransformersClassifier(model, torch.nn.Identity())
        raise ModelError(
            f"The image processor of {source} cannot be loaded ({_describe_error(error)}). Save it beside "
            "the model with save_pretrained, or state the model's normalization with mean and std."
        ) from error
    return _TransformersClassifier(model, _ImageProcessor(processor, source, normalizes=normalizes))
