"""Runs a glassloop command on one rank, and saves its exit status and error output.

python -m support.exit_status FOLDER COMMAND...
"""

import io
import json
import os
import sys
from contextlib import redirect_stderr
from pathlib import Path

from glassloop.scripts.cli import main

if __name__ == "__main__":
    with redirect_stderr(io.StringIO()) as errors:
        status = main(sys.argv[2:])
    end = {"status": status, "stderr": errors.getvalue()}
    Path(sys.argv[1], f"rank{os.environ['RANK']}.json").write_text(json.dumps(end))
