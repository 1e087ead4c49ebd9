"""Running one half of the demo while the other runs, so that neither leaves a core idle."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def beside(*arguments: str) -> Iterator[None]:
    """Run a dkt command during the body. What it prints follows the body's, and so does its end."""
    command = [sys.executable, "-P", "-m", "dkt", *arguments]
    with (
        tempfile.TemporaryFile("w+") as printed,
        subprocess.Popen(command, stdout=printed, stderr=subprocess.PIPE, text=True) as other,
    ):
        try:
            yield
            assert other.stderr
            sys.stdout.flush()
            sys.stderr.writelines(other.stderr)
        except BaseException:
            other.terminate()
            other.communicate()
            raise
        status = other.wait()
        printed.seek(0)
        shutil.copyfileobj(printed, sys.stdout)
    if status:
        sys.exit(status)
