import pandas as pd
import pytest

from unmask.harness.experiments.table1_columns import PROTOCOL_COLUMNS
from unmask.harness.storage.table_checks import verify_table


def test_table1_marks_failed_row_and_keeps_other_rows(cli):
    # The images of `jpeg` are not available offline.
    job = ("experiment=table1", "n=2", "table1.rows=[jpeg,cascade]", "table1.auto=true")
    cli(*job, status=1)
    table = pd.read_csv(cli.out / "table1.csv").set_index("defense")
    assert "dev_dataset.csv" in table.at["jpeg", "error"]
    row = table.loc["cascade"]
    assert [pair.partition(":")[0] for pair in row["runs"].split()] == [
        "paper",
        "nonadaptive",
        "auto",
        "authors",
    ]
    assert sorted(row["attacks"].split()) == sorted(set(cli.read_summary()["attack"]))
    assert row["epsilon"] == pytest.approx(4 / 255)
    attack_accuracies = row[
        ["authors_attack_accuracy", "paper_attack_accuracy", "nonadaptive_accuracy", "auto_accuracy"]
    ]
    assert row["robust_accuracy"] <= attack_accuracies.min()
    for file_name in ("table1.md", "table1_short.md", "table1.tex", "report.html"):
        assert "FAILED" in (cli.out / file_name).read_text(encoding="utf-8")
    assert cli(*job, status=1).count(": reused") == 4
    cli("task=verify")
    assert (cli.out / "table1.png").exists()
    path = cli.out / "table1.csv"
    table.drop(columns=list(PROTOCOL_COLUMNS)).to_csv(path)
    assert verify_table(path) == []
    changes = {"verdict": "other", "contrast": 0.123, "second_n": 5, "source_hash": "0", "commit": ["a", "b"]}
    for column, value in changes.items():
        table.assign(**{column: value}).to_csv(path)
        assert column in verify_table(path)[0]
    table.assign(robust_accuracy=0.123).to_csv(path)
    assert "in table1.csv, robust_accuracy" in cli("task=verify", status=1)


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("table1.size=huge", "Unknown table1.size"),
        ("table1.rows=[]", "table1.rows is empty"),
        ("table1.rows=[rotation]", "not in the paper's Table 1"),
        ("attack=pgd", "chooses attack"),
        ("epsilon=0.1", "chooses epsilon"),
    ],
)
def test_table1_rejects_invalid_setting(cli, override, expected_message):
    assert expected_message in cli.expect_error("experiment=table1", override)
