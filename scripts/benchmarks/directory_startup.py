"""Measures how the start of a run depends on the number of files in `dataset=folder`.

Usage: python scripts/benchmarks/directory_startup.py
"""

import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

FILE_COUNTS = (500, 50_000)
CLASS_COUNT = 10
REPETITIONS = 3
SELECT_IMAGES = """
import sys
from pathlib import Path
from unmask.data.catalog import DatasetLoader

loader = DatasetLoader({"name": "folder", "path": sys.argv[1]}, Path(), download=False)
images = loader.select(n=10, default_n=10, seed=0).images
images.compute_sha256()
images.to_array()
"""


def create_class_directories(root: Path, file_count: int) -> None:
    """Write `file_count` PNG files of 32 x 32 pixels under `root`."""
    content = io.BytesIO()
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(content, format="PNG")
    for label in range(CLASS_COUNT):
        directory = root / str(label)
        directory.mkdir(parents=True)
        for index in range(file_count // CLASS_COUNT):
            (directory / f"{index}.png").write_bytes(content.getvalue())


def measure_cpu_seconds(*arguments: str) -> float:
    """Run Python with `arguments`, and return its user and system time."""
    before = os.times()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    run_script = str(Path(__file__).parents[2] / "run.py")
    print("| Files | Import, select and decode 10 images | Whole command |\n|---|---|---|")
    for file_count in FILE_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory, "images")
            create_class_directories(root, file_count)
            selection = min(measure_cpu_seconds("-c", SELECT_IMAGES, str(root)) for _ in range(REPETITIONS))
            overrides = [
                "dataset=folder",
                f"dataset.path={root}",
                "n=10",
                "attack=none",
                f"out={directory}/out",
            ]
            command = measure_cpu_seconds(run_script, *overrides)
        print(f"| {file_count:,} | {selection:.2f} s | {command:.1f} s |")


if __name__ == "__main__":
    main()
