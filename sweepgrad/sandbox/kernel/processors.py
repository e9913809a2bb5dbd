"""The numbers of system calls, and the registers that hold their arguments, on each kind of processor."""

import platform
from dataclasses import dataclass


@dataclass(frozen=True)
class Processor:
    audit_arch: int  # how seccomp names it
    numbers: dict[str, int]
    registers: int  # how many ptrace gives. The fields below are places among them.
    number: int
    arguments: tuple[int, ...]
    result: int
    stack: int
    number_set: int | None = None  # the register set through which a call's number is changed, if it has its own


def _table(text: str) -> dict[str, int]:
    return {name: int(number) for name, number in (pair.split("=") for pair in text.split())}


# From 424 on, all processors have the same numbers.
EVERYWHERE = _table(
    "io_uring_setup=425 open_tree=428 move_mount=429 fsopen=430 fspick=433 openat2=437 faccessat2=439 "
    "mount_setattr=442 fchmodat2=452"
)
LAST_KNOWN = 462  # mseal. Some later calls take paths, such as setxattrat.

X86_64 = Processor(
    audit_arch=0xC000003E,
    numbers=EVERYWHERE
    | _table(
        "open=2 stat=4 lstat=6 lseek=8 ioctl=16 access=21 connect=42 sendto=44 sendmsg=46 bind=49 listen=50 "
        "truncate=76 getcwd=79 chdir=80 rename=82 mkdir=83 rmdir=84 creat=85 link=86 unlink=87 symlink=88 readlink=89 "
        "chmod=90 fchmod=91 chown=92 fchown=93 lchown=94 utime=132 mknod=133 statfs=137 pivot_root=155 chroot=161 "
        "acct=163 mount=165 umount2=166 swapon=167 setxattr=188 lsetxattr=189 fsetxattr=190 getxattr=191 "
        "lgetxattr=192 listxattr=194 llistxattr=195 removexattr=197 lremovexattr=198 fremovexattr=199 getdents64=217 "
        "utimes=235 inotify_add_watch=254 openat=257 mkdirat=258 mknodat=259 fchownat=260 futimesat=261 "
        "newfstatat=262 unlinkat=263 renameat=264 linkat=265 symlinkat=266 readlinkat=267 fchmodat=268 faccessat=269 "
        "utimensat=280 open_by_handle_at=304 sendmmsg=307 setns=308 renameat2=316 seccomp=317 execveat=322 "
        "execve=59 kill=62 statx=332"
    ),
    registers=27,
    number=15,
    arguments=(14, 13, 12, 7, 9, 8),
    result=10,
    stack=19,
)
AARCH64 = Processor(
    audit_arch=0xC00000B7,
    numbers=EVERYWHERE
    | _table(
        "setxattr=5 lsetxattr=6 fsetxattr=7 getxattr=8 lgetxattr=9 listxattr=11 llistxattr=12 removexattr=14 "
        "lremovexattr=15 fremovexattr=16 getcwd=17 inotify_add_watch=27 ioctl=29 mknodat=33 mkdirat=34 unlinkat=35 "
        "symlinkat=36 linkat=37 renameat=38 umount2=39 mount=40 pivot_root=41 statfs=43 truncate=45 faccessat=48 "
        "chdir=49 chroot=51 fchmod=52 fchmodat=53 fchownat=54 fchown=55 openat=56 getdents64=61 lseek=62 "
        "readlinkat=78 newfstatat=79 utimensat=88 acct=89 bind=200 listen=201 connect=203 sendto=206 sendmsg=211 "
        "execve=221 swapon=224 open_by_handle_at=265 setns=268 sendmmsg=269 renameat2=276 seccomp=277 execveat=281 "
        "statx=291 kill=129"
    ),
    registers=34,
    number=8,
    arguments=(0, 1, 2, 3, 4, 5),
    result=0,
    stack=31,
    number_set=0x404,  # NT_ARM_SYSTEM_CALL
)
KNOWN = {"x86_64": X86_64, "aarch64": AARCH64}
THIS = KNOWN.get(platform.machine(), X86_64)  # On any other, `support.py` refuses before this is used.
