"""A system call at which a traced thread has stopped, and the ways to change it."""

import ctypes
import errno
import os
from collections.abc import Callable

from sweepgrad.sandbox.kernel import libc
from sweepgrad.sandbox.kernel.processors import THIS

GET_REGISTERS, SET_REGISTERS, GENERAL_REGISTERS = 0x4204, 0x4205, 1
NAMES = {number: name for name, number in THIS.numbers.items()}
NO_CALL = -1
AT_FDCWD = -100  # the descriptor that stands for the working directory
RED_ZONE = 128  # bytes under the stack pointer that the thread may be using
USUAL_PATH, LONGEST_PATH = 256, 4096

# One thread is looked at at a time, so one buffer serves all.
_registers = (ctypes.c_int64 * THIS.registers)()
_buffer = (ctypes.c_size_t * 2)(ctypes.addressof(_registers), ctypes.sizeof(_registers))
_BUFFER_AT = ctypes.addressof(_buffer)


class Call:
    """A handler may change `arguments`, or call `answer` or `become`. If it does nothing, the call runs as it is."""

    __slots__ = ("_answer", "_free", "_given", "_memory", "_number", "after", "arguments", "name", "thread")

    def __init__(self, thread: int, memory: Callable[[int], int]) -> None:
        """`memory` gives a descriptor of a thread's memory. Raises ProcessLookupError if it has just been killed."""
        libc.checked(libc.ptrace(GET_REGISTERS, thread, GENERAL_REGISTERS, _BUFFER_AT))
        self.thread, self._memory = thread, memory
        self.name = NAMES.get(_registers[THIS.number], "")
        self.arguments = [_registers[place] for place in THIS.arguments]
        self.after: Callable[[int], int] | None = None  # is given the kernel's result, and returns the thread's
        self._given = self.arguments.copy()
        self._free = _registers[THIS.stack] - RED_ZONE
        self._number: int | None = None
        self._answer = 0

    def integer(self, place: int) -> int:
        """An argument that is an int in C, whose upper half may hold anything."""
        return ctypes.c_int(self.arguments[place]).value

    def read(self, address: int, length: int) -> bytes:
        memory = self._memory(self.thread)
        try:
            return os.pread(memory, length, address)
        except OSError:
            raise libc.failure(errno.EFAULT) from None

    def write(self, address: int, data: bytes) -> None:
        if os.pwrite(self._memory(self.thread), data, address) < len(data):
            raise libc.failure(errno.EFAULT)

    def path(self, place: int) -> str:
        """Empty for a null pointer."""
        if not (address := self.arguments[place]):
            return ""
        for length in (USUAL_PATH, LONGEST_PATH):
            text, ended, _ = self.read(address, length).partition(b"\0")
            if ended:
                return os.fsdecode(text)
        raise libc.failure(errno.ENAMETOOLONG)

    def pointers(self, place: int) -> list[int]:
        """A list that ends with a null pointer, as argv does."""
        found: list[int] = []
        while pointer := int.from_bytes(self.read(self.arguments[place] + 8 * len(found), 8), "little"):
            found.append(pointer)
        return found

    def in_proc(self, descriptor: int) -> str:
        """The link to one of the thread's open files."""
        return f"/proc/{self.thread}/cwd" if descriptor == AT_FDCWD else f"/proc/{self.thread}/fd/{descriptor}"

    def opened_as(self, descriptor: int) -> str:
        try:
            return os.readlink(self.in_proc(descriptor))
        except FileNotFoundError:
            raise libc.failure(errno.EBADF) from None

    def lend(self, data: bytes) -> int:
        """The address of a copy of `data` on the thread's stack, which lasts until the call returns."""
        self._free = (self._free - len(data)) & ~0xF
        self.write(self._free, data)
        return self._free

    def lend_path(self, path: str) -> int:
        return self.lend(os.fsencode(path) + b"\0")

    def answer(self, result: int) -> None:
        """The kernel does nothing, and the thread gets `result`: an error's number is negative."""
        self.arguments, self.after = self._given.copy(), None
        self._number, self._answer = NO_CALL, result

    def become(self, name: str, *arguments: int) -> None:
        self._number = THIS.numbers[name]
        self.arguments[: len(arguments)] = arguments

    def apply(self) -> bool:
        """Hands the changes to the kernel. True if `finish` must be called when the call returns."""
        if self._number is None and self.arguments == self._given:
            return self.after is not None
        for place, value in zip(THIS.arguments, self.arguments, strict=True):
            _registers[place] = value
        if self._number == NO_CALL:
            _registers[THIS.result] = self._answer
        if self._number is not None and THIS.number_set is None:
            _registers[THIS.number] = self._number
        elif self._number is not None:
            number = ctypes.c_int(self._number)
            buffer = (ctypes.c_size_t * 2)(ctypes.addressof(number), ctypes.sizeof(number))
            libc.checked(libc.ptrace(SET_REGISTERS, self.thread, THIS.number_set, ctypes.addressof(buffer)))
        libc.checked(libc.ptrace(SET_REGISTERS, self.thread, GENERAL_REGISTERS, _BUFFER_AT))
        return self._number != NO_CALL

    def finish(self) -> None:
        """Gives the thread its registers back: its code relies on them, and so does a call that starts again."""
        libc.checked(libc.ptrace(GET_REGISTERS, self.thread, GENERAL_REGISTERS, _BUFFER_AT))
        result = _registers[THIS.result]
        for place, value in zip(THIS.arguments, self._given, strict=True):
            _registers[place] = value
        _registers[THIS.number] = THIS.numbers[self.name]
        try:
            _registers[THIS.result] = self.after(result) if self.after else result
        except OSError as error:
            _registers[THIS.result] = -(error.errno or errno.EIO)
        libc.checked(libc.ptrace(SET_REGISTERS, self.thread, GENERAL_REGISTERS, _BUFFER_AT))


Handler = Callable[[Call], None]  # An OSError that it raises becomes the call's result.
