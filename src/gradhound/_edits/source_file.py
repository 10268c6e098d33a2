"""Reads a source file as plain text, and writes it back the way it was saved."""

from __future__ import annotations

import codecs
import contextlib
import difflib
import os
import re
import stat
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gradhound._errors import GradhoundError
from gradhound._source.installed import PACKAGE_FOLDERS, target_folder

LARGEST_FILE = 256 * 2**20

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_COOKIE = re.compile(rb"(?:[ \t\f]*(?:#[^\r\n]*)?(?:\r\n|\r|\n))??[ \t\f]*#[^\r\n]*?coding[:=][ \t]*([-\w.]+)")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    text: str
    """With no byte order mark, and with "\\n" for every line end. Edits work on this."""
    data: bytes
    encoding: str
    mark: bytes

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> SourceFile:
        path = Path(path)
        data = _read_bytes(path)
        mark, encodings = _encodings_to_try(data)
        for encoding in encodings:
            try:
                text = data[len(mark) :].decode(encoding)
            except LookupError:
                reason = f"it declares the unknown encoding {encoding!r}"
            except UnicodeError as error:
                before = data[: len(mark) + getattr(error, "start", 0)]
                reason = f"line {len((before + b'.').splitlines())} is not valid {encoding}"
            else:
                return cls(path, text.replace("\r\n", "\n").replace("\r", "\n"), data, encoding, mark)
        raise GradhoundError(f"cannot read {path}: {reason}")

    def encoded(self, text: str) -> bytes:
        """The bytes that `write` would leave in the file."""
        if self.mark + self._encode(self._as_saved()) != self.data:
            raise GradhoundError(f"cannot write {self.path}: saving it as {self.encoding} would change other lines")
        return self.mark + self._encode("".join(self._with_line_ends(text)))

    def write(self, text: str) -> SourceFile:
        """Replaces the file in one step, and returns it as it now is."""
        data, target = self.encoded(text), Path(os.path.realpath(self.path))
        if is_installed(target):
            raise GradhoundError(f"{self.path} belongs to an installed package, which gradhound never edits")
        try:
            self._replace(target, data)
        except OSError as error:
            raise GradhoundError(f"cannot write {self.path}: {error.strerror}") from None
        return SourceFile(self.path, text, data, self.encoding, self.mark)

    def diff(self, text: str, name: str | None = None) -> str:
        """A unified diff with the file's own line ends, for `patch -p1` or `git apply`."""
        before, after = lines_of(self._as_saved()), self._with_line_ends(text)
        if self.mark == codecs.BOM_UTF8 and before and after:
            before[0], after[0] = "\ufeff" + before[0], "\ufeff" + after[0]
        return _unified(before, after, name or self.path.as_posix())

    def _as_saved(self) -> str:
        return self.data[len(self.mark) :].decode(self.encoding)

    def _encode(self, text: str) -> bytes:
        try:
            return text.encode(self.encoding)
        except UnicodeEncodeError as error:
            letter = text[error.start]
            raise GradhoundError(f"cannot write {self.path}: {self.encoding} has no {letter!r}") from None

    def _with_line_ends(self, text: str) -> list[str]:
        """A line that stays keeps its end. Any other takes the end of the line that it replaces or follows."""
        saved, new = lines_of(self._as_saved()), lines_of(text)
        ends = [line[len(line.rstrip("\r\n")) :] for line in saved]
        kinds = [end for end in dict.fromkeys(ends) if end] or ["\n"]
        if len(kinds) == 1:
            return [line.replace("\n", kinds[0]) for line in new]
        old = [line.strip() for line in saved]  # a line that was only indented is still the same line
        result: list[str] = []
        for _, start, stop, first, last in difflib.SequenceMatcher(
            None, old, list(map(str.strip, new)), autojunk=len(old) > 2000
        ).get_opcodes():
            for offset, line in enumerate(new[first:last]):
                end = ends[max(0, min(start + offset, stop - 1))] or kinds[0]
                if line == "\n" == end and result and result[-1].endswith("\r"):
                    end = "\r"  # or the two would read as one line end
                result.append(line.replace("\n", end))
        return result

    def _replace(self, target: Path, data: bytes) -> None:
        status = target.stat()
        if not status.st_mode & 0o222 or not os.access(target, os.W_OK):
            raise GradhoundError(f"cannot write {self.path}: it is read-only")
        handle, draft = tempfile.mkstemp(dir=target.parent, prefix=".gradhound-", suffix=".tmp")
        try:
            with os.fdopen(handle, "wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            with contextlib.suppress(OSError, AttributeError):  # only root may give a file away
                os.chown(draft, status.st_uid, status.st_gid)
            os.chmod(draft, stat.S_IMODE(status.st_mode))
            if target.read_bytes() != self.data:
                raise GradhoundError(f"{self.path} has changed since it was read, so it was left as it is")
            os.replace(draft, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)


def lines_of(text: str) -> list[str]:
    """With their ends. Unlike `str.splitlines`, it breaks only where Python does, and not at a form feed."""
    return _LINE.findall(text)


def is_installed(path: str | os.PathLike[str]) -> bool:
    """Whether the file is in the standard library or in any environment's packages. An editable install is not."""
    real = Path(os.path.realpath(path))
    if PACKAGE_FOLDERS.intersection(real.parts[:-1]) or target_folder(str(real)):
        return True
    homes = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    return any(real.is_relative_to(os.path.realpath(home)) for home in homes)


def unified_diff(before: str, after: str, name: str) -> str:
    return _unified(lines_of(before), lines_of(after), name)


def _unified(before: list[str], after: list[str], name: str) -> str:
    name = name.lstrip("/") + "\t" * (" " in name)  # the tab tells patch where the name ends
    lines = difflib.unified_diff(before, after, f"a/{name}", f"b/{name}")
    return "".join(line if line.endswith(("\n", "\r")) else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _read_bytes(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise GradhoundError(f"cannot read {path}: it is not a regular file")
        if status.st_size > LARGEST_FILE:
            raise GradhoundError(f"cannot read {path}: it is larger than {LARGEST_FILE >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise GradhoundError(f"cannot read {path}: {error.strerror}") from None


def _encodings_to_try(data: bytes) -> tuple[bytes, tuple[str, ...]]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return mark, (encoding,)
    if len(data) > 1 and data[:2].count(0) == 1:  # UTF-16 with no mark: source starts with an ASCII character
        return b"", ("utf-16-le" if data[0] else "utf-16-be",)
    if cookie := _COOKIE.match(data):
        declared = cookie[1].decode().lower().replace("_", "-")
        # Python allows Emacs's suffixes, as in utf-8-unix.
        return b"", (re.sub(r"^(utf-8|latin-1|iso-8859-1|iso-latin-1)-.*", r"\1", declared).replace("iso-lat", "lat"),)
    # An undeclared legacy encoding shows only in strings and comments, and Latin-1 gives every byte back.
    return b"", ("utf-8", "cp1252", "latin-1")
