"""Runs every `unmask` command of the manual at a small size. It imports only unmask's own requirements.

python -m support.documented_commands [key=value ...]
"""

import contextlib
import io
import re
import shlex
import sys
from pathlib import Path

from support.paths import ROOT
from unmask.harness.cli.exit_status import EXIT_BELOW_THRESHOLD, EXIT_INCONCLUSIVE, EXIT_INVALID_INPUT
from unmask.harness.cli.main import main

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("results/*.md")])
RESULT_STATUSES = (0, EXIT_INCONCLUSIVE, EXIT_BELOW_THRESHOLD)
"""Two images can be too few for evidence that an attack works, or for an accuracy above `fail_below`."""
STORED_RUN_TASKS = ("task=compare", "task=export", "task=report", "task=verify")
SMALL_SIZES = {
    "attack=": ("attack.steps=2",),
    "task=train": ("train.steps=1", "defense=none", "model=compact", "weights_dir=weights"),
    "experiment=table1": ("table1.rows=[madry]", "scale=quick"),
}
"""The overrides that are added to a command with an argument that starts with the key."""


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def run_doc_examples(page_name, directory, run_command):
    """Save each code block whose first line names a file, and run the other Python and shell blocks."""
    namespace = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", read_page(page_name), re.DOTALL):
        if file_comment := re.match(r"# (\S+\.(py|yaml))\n", code):
            (directory / file_comment[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, namespace)
        elif language == "sh":
            for line in code.splitlines():
                _, *argv = shlex.split(line)
                run_command(*argv)


def list_commands():
    """The commands of `extending.md` are omitted, because they need changes to the package."""
    pages = [page for page in PAGES if page.name != "extending.md"]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    code = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    commands = re.findall(r"(?:^|&& )(?:unmask|python run.py) ([^&\n]*)", code, re.MULTILINE)
    return [shlex.split(command, comments=True) for command in dict.fromkeys(commands)]


def shrink_command(argv, default_overrides):
    overrides = [] if set(argv) & set(STORED_RUN_TASKS) else ["n=2"]
    for prefix, small_overrides in SMALL_SIZES.items():
        if any(argument.startswith(prefix) and argument != "attack=auto" for argument in argv):
            overrides += small_overrides
    if "model.path=mine.keras" in argv:
        # The `task=verify` of another page would refuse to import this page's Python file.
        overrides += ["dataset=npz", "dataset.path=mine.npz", "out=mine"]
    arguments = [*default_overrides, *argv, *overrides]
    return sorted({argument.partition("=")[0]: argument for argument in arguments}.values(), key="-m".__ne__)


def run_commands(default_overrides):
    """Return the number of commands that neither work nor name an extra."""
    run_doc_examples("audit.md", Path.cwd(), lambda *argv: None)
    failure_count = 0
    for argv in list_commands():
        with contextlib.redirect_stderr(io.StringIO()) as log, contextlib.redirect_stdout(log):
            status = main(shrink_command(argv, default_overrides))
        names_extra = status == EXIT_INVALID_INPUT and "pip install '.[" in log.getvalue()
        print(status, shlex.join(argv), flush=True)
        if status not in RESULT_STATUSES and not names_extra:
            print(log.getvalue())
            failure_count += 1
    return failure_count


if __name__ == "__main__":
    sys.exit(run_commands(sys.argv[1:]))
