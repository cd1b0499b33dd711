"""`task=verify`: checks stored results against their checksums, their data and the real defense."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from ...core.errors import ThreatModelViolationError, UnmaskError, VerificationError, require
from ..cli.console import print_stdout, show_progress
from ..cli.process import configure_process
from ..config.run_config import RunConfig
from ..config.run_spec import RunSpec
from .curve_checks import check_curve
from .known_faults import find_known_faults
from .migrations import restore_run_config
from .records import DESCRIPTION_KEY, EvaluationRecord, read_predictions
from .run_directory import (
    CONFIG_FILE,
    RESULTS_FILE,
    check_checksums,
    list_run_directories,
    read_config,
    require_finished_runs,
)
from .saved_results import is_saved_result
from .table_checks import check_audit_file, verify_tables

if TYPE_CHECKING:
    from ...core.predictor import Predictor

PredictorCache = dict[str, "Predictor"]
"""Holds the predictor of the previous run. Runs of one defense share its outputs on the clean images."""


def _check_hashes(run_spec: RunSpec, stored_hashes: Mapping[str, str]) -> None:
    for name, digest in run_spec.hashes.items():
        # Any release may verify a run: rescoring shows whether its code gives the same predictions.
        if name == "code":
            continue
        subject = "images" if name == "data" else f"weights or code of the {name.split()[0]}"
        require(
            digest == stored_hashes.get(name),
            f"the {subject} differ from those of the run.",
            VerificationError,
        )


def _check_record(run_spec: RunSpec, record: EvaluationRecord) -> None:
    # `overrides` contains paths and the back end, which may differ from those of the run.
    description = {key: value for key, value in run_spec.describe().items() if key != "overrides"}
    require(
        description.items() <= record.metadata[DESCRIPTION_KEY].items(),
        f"{RESULTS_FILE} and {CONFIG_FILE} describe different runs.",
        VerificationError,
    )
    require(
        np.array_equal(record.arrays["index"], run_spec.dataset.index)
        and np.array_equal(record.arrays["label"], run_spec.dataset.labels),
        "the stored indices or labels are not those of the data set.",
        VerificationError,
    )


def _rescore_stored_run(
    directory: Path, run_config: RunConfig, stored_config: Mapping[str, Any], predictors: PredictorCache
) -> list[str]:
    run_spec = RunSpec.from_config(run_config)
    _check_hashes(run_spec, stored_config["hashes"])
    _check_record(run_spec, read_predictions(directory / RESULTS_FILE))
    configure_process(run_config.backend)
    # Deferred, because these import the back end.
    from ...core.predictor import Predictor
    from ..evaluation.model_builder import build_defended_classifier, get_model_cache_key
    from .rescoring import rescore_run

    cache_key = get_model_cache_key(run_spec)
    if cache_key not in predictors:
        # Release the previous model before the next one is loaded.
        predictors.clear()
        predictors[cache_key] = Predictor(build_defended_classifier(run_spec))
    messages = rescore_run(
        predictors[cache_key],
        run_spec.dataset,
        directory / RESULTS_FILE,
        threat=run_spec.threat,
        stored_config=stored_config,
    )
    return messages + run_spec.assets.list_shadowing_warnings(run_spec.assets.list_checkpoints())


def _verify_run(directory: Path, config: RunConfig, predictors: PredictorCache) -> list[str]:
    """Raise if the run in `directory` fails a check. Otherwise, return messages for the user."""
    check_checksums(directory)
    stored_config = read_config(directory)
    require(
        not is_saved_result(stored_config),
        "the run was saved from Python, so its model and images are not on disk. "
        "Verify it with unmask.verify(directory, model, images, labels).",
        VerificationError,
    )
    record = read_predictions(directory / RESULTS_FILE)
    check_audit_file(directory, record)
    check_curve(directory, record)
    faults = find_known_faults(directory, stored_config, record)
    require(not faults.certain, " ".join(faults.certain), VerificationError)
    try:
        run_config = restore_run_config(stored_config, config)
        messages = _rescore_stored_run(directory, run_config, stored_config, predictors)
    except UnmaskError as error:
        raise VerificationError(" ".join([str(error), *faults.suspected])) from error
    return messages + faults.undetectable


def _verify_runs(directories: list[Path], config: RunConfig) -> list[str]:
    failures = []
    predictors: PredictorCache = {}
    with show_progress("verifying", len(directories)) as bar:
        for completed_count, directory in enumerate(directories, start=1):
            try:
                messages = _verify_run(directory, config, predictors)
            except (UnmaskError, ThreatModelViolationError, KeyError, TypeError, yaml.YAMLError) as error:
                failures.append(f"{directory.name}: {error}")
            else:
                print_stdout("\n      ".join([f"ok    {directory.name}", *messages]))
            bar.update(completed_count)
    return failures


def verify_results(config: RunConfig) -> bool:
    """Verify every run and table in the output directory, and print the outcome of each.

    Args:
        config: The current command. It supplies the back end, the directories and the user's files.

    Returns:
        Whether every check passed.

    Raises:
        ConfigError: The output directory contains no finished run.
    """
    output_directory = config.output_directory
    directories = list_run_directories(output_directory)
    require_finished_runs(output_directory, len(directories))
    failures = _verify_runs(directories, config) + verify_tables(output_directory)
    for failure in failures:
        print_stdout(f"FAIL  {failure}")
    if failures:
        print_stdout(f"Verification failed: {output_directory}")
    else:
        print_stdout(f"All {len(directories)} runs and their tables verify.")
    return not failures
