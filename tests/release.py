"""The first release, from the repository's history."""

import io
import subprocess
import tarfile
from pathlib import Path

RELEASE, ROOT = "2718179", Path(__file__).parents[1]


def unpack_release(folder):
    archive = subprocess.run(["git", "archive", RELEASE, "ismstream"], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this needs the commit {RELEASE}. Run: git fetch --unshallow"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
