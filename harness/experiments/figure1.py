"""`experiment=figure1`: accuracy against epsilon, for thermometer encoding and adversarial training."""

from collections.abc import Sequence

import pandas as pd

from ...core.threat import parse_epsilon
from ..cli.console import print_stdout, print_table, show_progress
from ..config.run_config import RunConfig
from ..reporting.curve_plot import plot_curves
from ..reporting.formatting import format_summary_row
from ..reporting.plots import write_plot
from ..storage.runner import Session
from ..storage.table_files import write_table
from .common import count_available_images, get_shared_overrides, run_experiment_job, uses_experiment_size

DEFENSES = ("none", "thermometer", "madry", "thermometer_adv")
EPSILONS = ("0/255", "1/255", "2/255", "4/255", "6/255", "8/255")
"""The rows of the table for each defense. The last one is the largest epsilon of the curves."""
DEFAULT_IMAGE_COUNT = 200


def run_figure1(config: RunConfig, overrides: Sequence[str], session: Session) -> bool:
    """Compute one robustness curve for each defense, and write `figure1.csv`, `.h5`, `.png` and `.pdf`.

    Args:
        config: The configuration of the command.
        overrides: The overrides from which `config` was composed.
        session: The state that the jobs share.

    Returns:
        True. Unlike in Table 1, a failing job ends the experiment.

    Raises:
        UnmaskError: An override conflicts with the experiment, or a job fails.
    """
    shared_overrides = get_shared_overrides("figure1", overrides)
    if uses_experiment_size(config):
        shared_overrides.append(f"n={count_available_images(shared_overrides, DEFAULT_IMAGE_COUNT)}")
    runs = {}
    with show_progress("Figure 1", len(DEFENSES)) as bar:
        for defense in DEFENSES:
            job_overrides = [*shared_overrides, "task=curve", f"defense={defense}", f"epsilon={EPSILONS[-1]}"]
            runs[defense] = run_experiment_job(job_overrides, session)
            bar.update(len(runs))
    rows = [run.get_summary_row(parse_epsilon(epsilon)) for run in runs.values() for epsilon in EPSILONS]
    stem = config.output_directory / "figure1"
    write_table(pd.DataFrame(rows), stem)
    title = f"{rows[0]['model']} models, {rows[0]['n']} CIFAR-10 images"
    curves = {defense: run.record.compute_curve() for defense, run in runs.items()}
    write_plot(plot_curves(curves, norm=rows[0]["norm"], title=title), stem)
    print_table([format_summary_row(row) for row in rows])
    print_stdout(f"Figure 1: {stem}.png (also .pdf, .csv and .h5)")
    return True
