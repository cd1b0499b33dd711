"""The progress of an evaluation, for both interfaces."""

from .console import ProgressBar, print_stderr

ATTACK_PROGRESS_FRACTION = 0.9
"""The fraction of a shard's progress that its attack accounts for. Scoring and writing are the rest."""


class ShardProgress:
    """Converts the progress of each shard to a number of images that never decreases."""

    def __init__(self, bar: ProgressBar) -> None:
        self._bar = bar
        self._finished_count = 0
        self._displayed_count = 0.0

    def report_attack_progress(self, shard_slice: slice, fraction: float) -> None:
        """Show that the attack on a shard has completed `fraction`."""
        shard_size = shard_slice.stop - shard_slice.start
        self._update_bar(self._finished_count + ATTACK_PROGRESS_FRACTION * fraction * shard_size)

    def report_shard_done(self, shard_slice: slice, is_reused: bool = False) -> None:
        """Count the images of a finished shard."""
        self._finished_count += shard_slice.stop - shard_slice.start
        self._update_bar(self._finished_count)
        if is_reused:
            print_stderr(f"Using the stored shard of images {shard_slice.start} to {shard_slice.stop - 1}.")

    def _update_bar(self, image_count: float) -> None:
        self._displayed_count = max(self._displayed_count, image_count)
        self._bar.update(self._displayed_count)
