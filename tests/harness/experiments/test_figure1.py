import pandas as pd
import pytest

from unmask.harness.experiments import figure1
from unmask.harness.storage.table_checks import verify_tables


@pytest.mark.slow
def test_figure1_takes_its_rows_from_one_curve(cli, monkeypatch):
    monkeypatch.setattr(figure1, "EPSILONS", ("0/255", "8/255"))
    monkeypatch.setattr(figure1, "DEFENSES", ("none",))
    monkeypatch.setattr(figure1, "DEFAULT_IMAGE_COUNT", 4)
    cli("experiment=figure1")
    table = pd.read_csv(cli.out / "figure1.csv")
    assert set(table["n"]) == {4}
    curves = table.pivot(index="epsilon", columns="defense", values="robust_accuracy")
    assert list(curves) == ["none"]
    assert table["run"].nunique() == 1
    assert (cli.out / table.at[0, "run"] / "curve.csv").exists()
    assert (curves.iloc[0] > curves.iloc[1]).all()
    assert (cli.out / "figure1.png").read_bytes().startswith(b"\x89PNG")
    assert (cli.out / "figure1.pdf").read_bytes().startswith(b"%PDF")
    assert verify_tables(cli.out) == []
    table.loc[0, "epsilon"] = 7 / 255
    table.to_csv(cli.out / "figure1.csv", index=False)
    assert "in figure1.csv, robust_accuracy is" in verify_tables(cli.out)[0]
