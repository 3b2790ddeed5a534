"""What is slow to make, such as a compiled kernel, kept on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from nnet.system import is_private


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


class CodeCache:
    """Files of one `kind`, each led by its checksum. Whatever goes wrong here only costs making a file again.

    Code that others could have written must not run, so both the folder and the file must be private.
    """

    def __init__(self, kind: str = "kernels") -> None:
        root = os.environ.get("NNET_CACHE_DIR") or platformdirs.user_cache_dir("nnet", appauthor=False)
        self.folder = Path(root, kind).absolute()
        self.usable = False
        with contextlib.suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self.usable = is_private(self.folder.stat())

    @staticmethod
    def key(*inputs: object) -> str:
        """A file name for the code that these inputs of a compiler give."""
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]

    def get(self, key: str) -> bytes | None:
        if self.usable:
            with contextlib.suppress(OSError), open(self.folder / key, "rb") as file:
                checksum, code = file.read(32), file.read()
                if is_private(os.fstat(file.fileno())) and checksum == _checksum(key, code):
                    return code
        return None

    def put(self, key: str, code: bytes) -> None:
        if not self.usable:
            return
        draft = self.folder / f"{key}.{os.urandom(8).hex()}"
        try:
            draft.touch(0o600)
            draft.write_bytes(_checksum(key, code) + code)
            draft.replace(self.folder / key)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()

    def keep_latest(self, count: int) -> None:
        """Delete all but the files that were written last."""
        if self.usable:
            with contextlib.suppress(OSError):
                newest_first = sorted(self.folder.iterdir(), key=lambda path: -path.stat().st_mtime_ns)
                for path in newest_first[count:]:
                    path.unlink(missing_ok=True)
