"""Ten PyTorch models that hold defense or deployment code around a network and keep its decisions."""

import io
import json

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
from torch.nn import functional
from torch_reference_model import TorchCompactNet, to_torch_images
from wrapper_cases import (
    CLASS_COUNT,
    IMAGE_SIZE,
    PIXEL_MAX,
    PLAIN_MODEL,
    ROBUST_MODEL,
    BaseModel,
    WrapperCase,
)

IMAGE_SHAPE = (1, IMAGE_SIZE, IMAGE_SIZE)


class Wrapper(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network


class InferenceServer(Wrapper):
    """Fills a preallocated output in micro-batches, in inference mode."""

    MICRO_BATCH_SIZE = 32

    def forward(self, x: Tensor) -> Tensor:
        with torch.inference_mode():
            probabilities = x.new_empty(len(x), CLASS_COUNT)
            for start in range(0, len(x), self.MICRO_BATCH_SIZE):
                rows = slice(start, start + self.MICRO_BATCH_SIZE)
                probabilities[rows] = self.network(x[rows]).softmax(dim=1)
        return probabilities


def quantize_statically(network: nn.Module) -> nn.Module:
    """Convert all layers to int8 kernels, calibrated on random blobs. No float copy is kept."""
    calibration_count = 256
    blob_grid_size = 7
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(calibration_count, 1, blob_grid_size, blob_grid_size, generator=generator)
    images = functional.interpolate(2 * noise - 1, size=IMAGE_SIZE, mode="bicubic").clamp(min=0, max=1)
    configuration = get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = quantize_fx.prepare_fx(network, configuration, example_inputs=(images,))
    prepared(images)
    return quantize_fx.convert_fx(prepared)


class GammaLookupTable(Wrapper):
    """Applies gamma correction by indexing a table with 8-bit pixel values."""

    GAMMA = 1.05

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.register_buffer("table", torch.linspace(0, 1, steps=PIXEL_MAX + 1) ** self.GAMMA)

    def forward(self, x: Tensor) -> Tensor:
        indices = (x * PIXEL_MAX).round().clamp(min=0, max=PIXEL_MAX).long()
        return self.network(self.table[indices])


def freeze_lookup_pipeline(network: nn.Module) -> nn.Module:
    """Trace, freeze, save and reload `GammaLookupTable`, which inlines the network and its weights."""
    traced = torch.jit.trace(GammaLookupTable(network).eval(), torch.zeros(2, *IMAGE_SHAPE))
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.freeze(traced), buffer)
    buffer.seek(0)
    return torch.jit.load(buffer)


class ShiftMajorityVote(Wrapper):
    """Returns the one-hot mode of the labels of three shifted views, which form the first axis."""

    SHIFTS = (0, -1, 1)

    def forward(self, x: Tensor) -> Tensor:
        views = torch.stack([x.roll(shift, dims=3) for shift in self.SHIFTS])
        labels = torch.stack([self.network(view).argmax(dim=1) for view in views])
        return functional.one_hot(labels.mode(dim=0).values, CLASS_COUNT).float()


class SoftStaircase(Wrapper):
    """Reduces the bit depth with steep sigmoids, whose exact gradient is near zero between steps."""

    STEP_COUNT = 15
    STEEPNESS = 200

    def forward(self, x: Tensor) -> Tensor:
        scaled = x * self.STEP_COUNT
        lower_level = scaled.floor()
        step = torch.sigmoid(self.STEEPNESS * (scaled - lower_level - 0.5))
        return self.network((lower_level + step) / self.STEP_COUNT)


class FixedPointLogits(Wrapper):
    """Returns the logits as 16-bit fixed-point numbers."""

    SCALE = 256

    def forward(self, x: Tensor) -> Tensor:
        return (self.network(x) * self.SCALE).to(torch.int16)


class FixedBatchExport(nn.Module):
    """Runs an exported program with a static batch size, and pads the last batch with zeros."""

    BATCH_SIZE = 16

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        example = torch.zeros(self.BATCH_SIZE, *IMAGE_SHAPE)
        self.program = torch.export.export(FixedPointLogits(network), (example,)).module()

    def train(self, mode: bool = True) -> "FixedBatchExport":
        # An exported program raises an error when its mode is set.
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        padding = x.new_zeros(-len(x) % self.BATCH_SIZE, *IMAGE_SHAPE)
        outputs = [self.program(batch) for batch in torch.cat([x, padding]).split(self.BATCH_SIZE)]
        return torch.cat(outputs)[: len(x)].float() / FixedPointLogits.SCALE


class PaletteUpload(Wrapper):
    """Encodes each image as a PNG file with an adaptive palette, and classifies the decoded file."""

    COLOR_COUNT = 32

    def transcode_image(self, image: Tensor) -> Tensor:
        pixels = image[0].mul(PIXEL_MAX).round().byte().cpu().numpy()
        buffer = io.BytesIO()
        Image.fromarray(pixels).quantize(colors=self.COLOR_COUNT).save(buffer, "PNG")
        return torch.from_numpy(np.array(Image.open(buffer).convert("L")))[None] / PIXEL_MAX

    def forward(self, x: Tensor) -> Tensor:
        return self.network(torch.stack([self.transcode_image(image) for image in x]).to(x.device))


class ContrastAdaptation(Wrapper):
    """Fits a gain for each image with an optimizer inside `forward`, to minimize the entropy."""

    STEP_COUNT = 2
    LEARNING_RATE = 0.01

    def forward(self, x: Tensor) -> Tensor:
        images = x.data
        with torch.enable_grad():
            gain = x.new_ones(len(x), 1, 1, 1, requires_grad=True)
            optimizer = torch.optim.Adam([gain], lr=self.LEARNING_RATE)
            for _ in range(self.STEP_COUNT):
                optimizer.zero_grad()
                log_probabilities = self.network(gain * images).log_softmax(dim=1)
                entropy = -(log_probabilities.exp() * log_probabilities).sum()
                entropy.backward()
                optimizer.step()
        return self.network(gain.data * images)


class TopKResponse(Wrapper):
    """Serializes the three highest probabilities to JSON with two decimals, and parses the response."""

    TOP_COUNT = 3
    DECIMALS = 2

    def create_response(self, x: Tensor) -> str:
        scores, labels = self.network(x).softmax(dim=1).topk(self.TOP_COUNT)
        rounded_scores = scores.round(decimals=self.DECIMALS)
        return json.dumps({"labels": labels.tolist(), "scores": rounded_scores.tolist()})

    def forward(self, x: Tensor) -> Tensor:
        response = json.loads(self.create_response(x))
        labels = torch.tensor(response["labels"], device=x.device)
        return x.new_zeros(len(x), CLASS_COUNT).scatter(1, labels, x.new_tensor(response["scores"]))


class RandomPixelDeflection(Wrapper):
    """Overwrites random pixels with their left neighbors, in place on a detached copy."""

    DEFLECTION_COUNT = 20

    def forward(self, x: Tensor) -> Tensor:
        images = x.detach().clone()
        indices = torch.arange(len(x))
        for _ in range(self.DEFLECTION_COUNT):
            rows, columns = torch.randint(low=1, high=IMAGE_SIZE, size=(2, len(x)))
            images[indices, :, rows, columns] = images[indices, :, rows, columns - 1]
        return self.network(images)


CASES = {
    "inference_server": WrapperCase(InferenceServer, ROBUST_MODEL),
    "frozen_lookup_table": WrapperCase(freeze_lookup_pipeline, ROBUST_MODEL),
    "shift_majority_vote": WrapperCase(ShiftMajorityVote, ROBUST_MODEL),
    "soft_staircase": WrapperCase(SoftStaircase, ROBUST_MODEL),
    "top_k_response": WrapperCase(TopKResponse, ROBUST_MODEL),
    "static_int8": WrapperCase(quantize_statically, PLAIN_MODEL),
    "fixed_batch_export": WrapperCase(FixedBatchExport, PLAIN_MODEL),
    "palette_upload": WrapperCase(PaletteUpload, PLAIN_MODEL),
    "contrast_adaptation": WrapperCase(ContrastAdaptation, PLAIN_MODEL),
    "pixel_deflection": WrapperCase(RandomPixelDeflection, PLAIN_MODEL, is_stochastic=True),
}


def load_network(base_model: BaseModel) -> nn.Module:
    """Return a new network on the CPU, which the int8 kernels require."""
    return TorchCompactNet(base_model.read_weights()).cpu()


def predict_classes(model: nn.Module, x: np.ndarray) -> np.ndarray:
    """Return the classes, of shape (N,), that `model` predicts for `x` of shape (N, H, W, C)."""
    return model(to_torch_images(x).cpu()).argmax(dim=1).numpy()
