import pytest

from unmask import configure_process
from unmask.core.backend.active import BACKEND_NAME
from unmask.core.errors import ConfigError
from unmask.harness.cli.process import get_environment_defaults


@pytest.mark.parametrize(
    ("core_count", "training", "expected"),
    [(1, False, "1"), (2, False, "1"), (2, True, None), (8, False, None)],
)
def test_get_environment_defaults_limits_threads_only_on_few_cores(core_count, training, expected):
    assert get_environment_defaults(core_count, training=training).get("TF_NUM_INTRAOP_THREADS") == expected


def test_configure_process_rejects_unknown_backend():
    with pytest.raises(ConfigError, match="Did you mean tensorflow"):
        configure_process("tensorflwo")


def test_configure_process_rejects_second_backend():
    with pytest.raises(ConfigError, match="new process"):
        configure_process("jax" if BACKEND_NAME == "torch" else "torch")
