"""Change files in a view. A file of the user's is copied before it is changed, and hidden instead of being deleted."""

import contextlib
import errno
import os
import shutil
import uuid
from stat import S_IMODE, S_ISDIR, S_ISLNK, S_ISREG, S_ISSOCK

from sweepgrad.audit.files import listing
from sweepgrad.audit.files.view import Place, View, failure, mode_of, real


def to_write(view: View, place: Place, keep: bool = True) -> str:
    """The path on disk at which `place` may be made or changed. Without `keep`, its contents will be thrown away."""
    if not place.copy or place.copied:
        return place.on_disk
    if place.mode and not (S_ISREG(place.mode) or S_ISDIR(place.mode) or S_ISLNK(place.mode)):
        return place.path  # a pipe, a socket or a device
    _copy_folder(view, place.path if S_ISDIR(place.mode) else os.path.dirname(place.path))
    if S_ISLNK(place.mode):
        with contextlib.suppress(FileExistsError):
            real.symlink(real.readlink(place.path), place.copy)
    elif S_ISREG(place.mode):
        _copy_file(view, place, keep)
    return place.copy


def to_make(view: View, place: Place) -> str:
    """The path on disk for something new."""
    if place.mode:
        raise failure(errno.EEXIST)
    if not place.copy and not mode_of(parent := os.path.dirname(place.path)) and view.find(parent).copied:
        make_really(parent)  # A cache, in a folder that so far only this run has.
    return to_write(view, place)


def remove(view: View, place: Place, folder: bool) -> None:
    if place.copy and not (S_ISSOCK(place.mode) and not place.copied):
        if not place.mode:
            raise failure(errno.ENOENT)
        _require_replaceable(view, place, folder)
        _hide(view, place)
        if not place.copied:
            return
    (real.rmdir if folder else real.unlink)(place.on_disk)


def rename(view: View, source: Place, target: Place) -> None:
    if not source.copy and not target.copy:
        return real.rename(source.path, target.path)
    if not (mode := mode_of(source.on_disk)):
        raise failure(errno.ENOENT)
    if source.path == target.path or (target.mode and _same_file(source, target)):
        return
    if target.path.startswith(source.path + "/"):
        raise failure(errno.EINVAL)
    if source.path.startswith(target.path + "/"):
        raise failure(errno.ENOTEMPTY)
    if (view.workdir + "/").startswith(source.path + "/"):
        raise failure(errno.EBUSY)
    if target.mode:
        _require_replaceable(view, target, S_ISDIR(mode))
    old = copy_all(view, source)
    if target.copy:
        _copy_folder(view, os.path.dirname(target.path))
        if S_ISDIR(mode):  # A file covers the user's by itself, with no moment in which neither is there.
            _hide(view, target)
    if source.copy:
        _hide(view, source)
    try:
        real.rename(old, target.copy or target.path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The sweep's folder is on another disk than a shared place, which the script had no reason to expect.
        draft = f"{target.copy or target.path}.{uuid.uuid4().hex[:8]}"
        if S_ISDIR(mode):
            shutil.copytree(old, draft, symlinks=True)
        else:
            shutil.copy2(old, draft, follow_symlinks=False)
        real.rename(draft, target.copy or target.path)
        (shutil.rmtree if S_ISDIR(mode) else real.unlink)(old)


def copy_all(view: View, place: Place) -> str:
    """As `to_write`, but with all that a folder holds."""
    on_disk = to_write(view, place)
    if place.copy and on_disk != place.copy:
        raise failure(errno.EPERM)  # A pipe or a device cannot be copied, and the user's must stay where it is.
    if S_ISDIR(place.mode) and not place.deleted and mode_of(place.path):
        for name in listing.entries(view, place):
            copy_all(view, view.find(f"{place.path}/{name}", follow=False))
    return on_disk


def make_really(folder: str) -> None:
    if not real.access(folder, os.F_OK):
        make_really(os.path.dirname(folder))
        with contextlib.suppress(FileExistsError):
            real.mkdir(folder)


def _same_file(one: Place, other: Place) -> bool:
    return os.path.samestat(real.lstat(one.on_disk), real.lstat(other.on_disk))


def _require_replaceable(view: View, place: Place, by_a_folder: bool) -> None:
    if S_ISDIR(place.mode) != by_a_folder:
        raise failure(errno.ENOTDIR if by_a_folder else errno.EISDIR)
    if by_a_folder and listing.entries(view, place):
        raise failure(errno.ENOTEMPTY)


def _hide(view: View, place: Place) -> None:
    if not place.deleted and mode_of(place.path):
        _copy_folder(view, os.path.dirname(place.path))
        make_really(view.marks)
        with open(view.mark_of(place.path), "wb") as mark:
            mark.write(os.fsencode(place.path) + b"\n")


def _copy_folder(view: View, path: str) -> None:
    """The folder alone, with those above it."""
    copy = view.copy_of(path.rstrip("/"))
    if mode_of(copy):
        return
    if copy in (view.inside, view.outside):
        make_really(os.path.dirname(copy))
    else:
        _copy_folder(view, os.path.dirname(path))
    with contextlib.suppress(FileExistsError):  # Another rank was first.
        real.mkdir(copy, S_IMODE(real.stat(path).st_mode) | 0o700)


def _copy_file(view: View, place: Place, keep: bool) -> None:
    """No rank sees half a copy, and of two that copy at once the first one wins."""
    draft = f"{os.path.dirname(view.marks)}/.copy-{uuid.uuid4().hex}"
    status = real.stat(place.path)
    real.close(real.open(draft, os.O_WRONLY | os.O_CREAT, 0o600))
    try:
        if keep:
            shutil.copyfile(place.path, draft)
        real.chmod(draft, S_IMODE(status.st_mode))
        real.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
        try:
            real.link(draft, place.copy)
        except OSError:
            if not mode_of(place.copy):  # a file system without hard links
                real.rename(draft, place.copy)
    finally:
        with contextlib.suppress(FileNotFoundError):
            real.unlink(draft)
