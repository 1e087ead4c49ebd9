"""The numba settings that every kernel shares.

Kernels are serial and release the GIL: Dask supplies the parallelism, and numba's own thread pool
can abort a process that calls it from two threads. numba notices a change to a kernel's own file
only, so a jitted callee belongs in its caller's file.
"""

import getpass
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.compiler_lock import global_compiler_lock

from dkt.core.keys import fingerprint

# All of fastmath but the promises that no NaN or infinity occurs.
_FASTMATH = {"reassoc", "contract", "nsz", "arcp", "afn"}
_OPTIONS: dict[str, Any] = {"nogil": True, "cache": True, "fastmath": _FASTMATH}
_OPTIONS |= {"error_model": "numpy", "no_cfunc_wrapper": True}  # none is passed as a value
_PATIENCE_SECONDS = 60  # with another process's compiling, which may have been suspended


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, and keep the machine code for later runs."""
    users_folder = numba.config.CACHE_DIR  # type: ignore[attr-defined]
    folder = Path(users_folder or _private_folder(), _shared_code())
    numba.config.CACHE_DIR = str(folder)  # type: ignore[attr-defined]
    try:
        dispatcher: Any = numba.njit(**_OPTIONS)(function)
        dispatcher.compile = partial(_compile_alone, dispatcher, folder)
        return dispatcher
    finally:
        numba.config.CACHE_DIR = users_folder  # type: ignore[attr-defined]


def _compile_alone(dispatcher: Any, folder: Path, signature: Any) -> Any:
    """Compile or load a kernel, after any process that is compiling it, whose code then serves."""
    function = dispatcher.py_func
    lock = folder / f"{function.__module__}.{function.__name__}.lock"
    with global_compiler_lock, ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # with no lock, both compile
            held = FileLock(lock, _PATIENCE_SECONDS, is_singleton=True, fallback_to_soft=False)
            stack.enter_context(held)  # a soft lock would outlive a process killed on another host
        return type(dispatcher).compile(dispatcher, signature)


@cache
def _shared_code() -> str:
    """Return a digest of what goes into kernels from outside their files, unnoticed by numba."""
    return fingerprint(*(Path(__file__).with_name(n).read_bytes() for n in ("jit.py", "simd.py")))


@cache
def _private_folder() -> str:
    """Return a private folder on local disk: numba's cache is not safe on network file systems."""
    user = os.getuid() if os.name == "posix" else getpass.getuser()
    folder = Path(tempfile.gettempdir(), f"dkt-numba-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if os.name == "posix" and folder.lstat().st_uid != user:  # never run another user's code
        return tempfile.mkdtemp(prefix="dkt-numba-")
    return str(folder)
