import pandas as pd
import pytest

from support.paths import ROOT
from unmask.harness.experiments.table1_columns import COLUMNS, ORIGINAL_COLUMNS
from unmask.harness.reporting.table1_text import format_short_rows, format_table1_rows, write_table1


@pytest.fixture
def table():
    """The first published row, with the columns of this release."""
    row = pd.read_csv(ROOT / "results" / "table1.csv")[:1].reindex(columns=list(COLUMNS))
    return row.assign(
        verdict="reproduced",
        masking="shattered",
        authors_protocol="FGSM",
        authors_attack_results="",
        authors_norm="linf",
        authors_epsilon=0.1,
    )


@pytest.mark.parametrize("file_name", ["table1.md", "table1.tex"])
def test_write_table1_reproduces_published_table_from_its_csv(tmp_path, file_name):
    write_table1(pd.read_csv(ROOT / "results" / "table1.csv"), tmp_path)
    assert (tmp_path / file_name).read_bytes() == (ROOT / "results" / file_name).read_bytes()


def test_write_table1_shows_inconclusive_row_without_interval(tmp_path):
    table = pd.read_csv(ROOT / "results" / "table1.csv")[:1]
    missing = dict.fromkeys(["robust_accuracy", "robust_low", "robust_high"], float("nan"))
    write_table1(table.assign(status="inconclusive", upper_bound=0.5, **missing), tmp_path)
    assert "| inconclusive (at most 50.0%) |" in (tmp_path / "table1.md").read_text()


@pytest.mark.parametrize(
    ("masking", "contrast", "expected"),
    [
        ("shattered", 0.25, "reproduced"),
        ("shattered", 0.24, "reproduced; no contrast"),
        ("none", 0.0, "reproduced"),
    ],
)
def test_format_short_rows_says_where_expected_contrast_is_missing(table, masking, contrast, expected):
    assert format_short_rows(table.assign(masking=masking, contrast=contrast))[0]["Verdict"] == expected


def test_write_table1_lists_second_radius_with_both_success_rates(table, tmp_path):
    second = {"epsilon": 0.5, "n": 50, "accuracy": 0.1, "low": 0.05, "high": 0.2, "targeted_n": 12}
    second |= {"targeted_sample_success_rate": 0.9, "targeted_success_rate": 0.75}
    write_table1(table.assign(**{f"second_{name}": value for name, value in second.items()}), tmp_path)
    assert (
        "| linf 0.5 | 50 | 10.0% (5.0-20.0%) | 12 | 90.0% | 75.0% |" in (tmp_path / "table1.md").read_text()
    )


def test_format_table1_rows_accepts_table_of_earlier_release(table):
    (cells,) = format_table1_rows(table[list(ORIGINAL_COLUMNS)].assign(authors_attack_accuracy=0.5))
    assert cells["Authors' attack"] == "50.0%"
    assert "Verdict" not in cells
