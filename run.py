"""The `unmask` command, for use from a checkout."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # The checkout's `models` and `data` packages would shadow a user's modules of the same names.
    checkout_directory = Path(__file__).resolve().parent
    sys.path = [entry for entry in sys.path if Path(entry).resolve() != checkout_directory]
    from unmask.harness.cli.main import main

    sys.exit(main())
