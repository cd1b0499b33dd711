import pandas as pd

from unmask.harness.storage.table_files import read_table_rows, write_table


def test_write_table_escapes_formulas_only_in_csv_text(tmp_path):
    table = pd.DataFrame({"name": ["=1+1", "@a", "a_b&c%"], "number": [-1, 0, 1]})
    write_table(table, tmp_path / "table")
    assert (tmp_path / "table.csv").read_text().split() == ["name,number", "'=1+1,-1", "'@a,0", "a_b&c%,1"]
    assert read_table_rows(tmp_path / "table.h5") == table.to_dict("records")
