"""Synthetic evaluation records, for tests that need no model."""

import numpy as np

from unmask.harness.storage.records import EvaluationRecord

CLASS_COUNT = 10


def create_record(is_robust, *, labels=None, is_unverified=None, start=0, **metadata):
    """Return a record in which every clean image is correct. `is_robust` is (N,) or (N, samples)."""
    is_robust = np.asarray(is_robust, bool).reshape(len(is_robust), -1)
    image_count, sample_count = is_robust.shape
    labels = np.zeros(image_count, int) if labels is None else np.asarray(labels)
    clean_predictions = np.repeat(labels[:, None], sample_count, axis=1)
    index = np.arange(start, start + image_count)
    arrays = {
        "index": index,
        "label": labels,
        "target": np.full(image_count, -1),
        "x_adv": np.zeros((image_count, 2, 2, 1), np.float32),
        "clean_pred": clean_predictions,
        "adv_pred": np.where(is_robust, clean_predictions, (clean_predictions + 1) % CLASS_COUNT),
        "distance": np.zeros(image_count, np.float32),
        "found_by": np.full(image_count, b"pgd"),
        "unverified": np.zeros(image_count, bool) if is_unverified is None else np.array(is_unverified, bool),
        "image_crc32": index.astype(np.uint32),
    }
    defaults = {"detects": False, "classes": CLASS_COUNT, "assessed": is_unverified is not None, "reason": ""}
    return EvaluationRecord(arrays, {}, defaults | metadata)
