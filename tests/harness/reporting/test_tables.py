from unmask.harness.reporting.tables import escape_latex, format_markdown_table


def test_escape_latex_keeps_text_literal():
    assert escape_latex(r"a_b&c% <\input>") == r"a\_b\&c\% \textless{}\textbackslash{}input\textgreater{}"


def test_format_markdown_table_keeps_text_literal():
    assert format_markdown_table([{"name": "a|<b>"}]).splitlines() == ["| name |", "| --- |", r"| a\|\<b\> |"]
