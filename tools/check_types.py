"""Run mypy on the source. Files that a stub would hide are checked as copies with other names."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for stub in SOURCE.rglob("*.pyi"):
            name = "-".join(stub.relative_to(SOURCE).with_suffix(".py").parts)
            shutil.copy(stub.with_suffix(".py"), Path(folder, name))
        sys.exit(subprocess.call([sys.executable, "-m", "mypy", SOURCE, folder], cwd=SOURCE.parent))
