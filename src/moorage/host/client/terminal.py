"""A real terminal for a job that `moorage run` was asked for at one."""

import fcntl
import os
import select
import signal
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LOCAL_FLAGS, _CONTROL_CHARACTERS = 3, 6


def in_foreground() -> bool:
    """Whether standard input is a terminal that is ours to read."""
    try:
        return os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True  # It is not our controlling terminal, so no job control applies.


class Terminal:
    """Relays between the caller's terminal and a new one, which becomes the job's controlling terminal.

    Ctrl-C is a SIGINT to the caller, unless the program has shown that it reads keys or controls jobs itself, as an
    editor, a REPL or a shell does. Then the key is the program's.
    """

    def __init__(self) -> None:
        self._master, self._slave = os.openpty()
        os.set_blocking(self._master, False)
        self._modes = termios.tcgetattr(0)
        termios.tcsetattr(self._slave, termios.TCSANOW, self._modes)
        self._copy_size()
        signal.signal(signal.SIGWINCH, lambda *_: self._copy_size())
        self.streams = (self._slave, self._slave, self._slave if os.isatty(2) else 2)
        self._typed = b""
        self._owns_keys = False

    def relay(self, until: int) -> None:
        with self._raw():
            while True:
                inputs = [until, self._master, *([] if self._typed else [0])]
                readable, writable, _ = select.select(inputs, [self._master] if self._typed else [], [])
                self._observe_program()
                if until in readable:
                    return self.drain()
                if self._master in readable:
                    self._show()
                if writable:
                    with suppress(BlockingIOError):
                        self._typed = self._typed[os.write(self._master, self._typed) :]
                if 0 in readable:
                    self._typed = os.read(0, 4096)
                    if not self._typed:
                        raise KeyboardInterrupt  # The terminal has been closed.
                    if self._modes[_CONTROL_CHARACTERS][termios.VINTR] in self._typed and not self._owns_keys:
                        self._typed = b""
                        signal.raise_signal(signal.SIGINT)

    def drain(self) -> None:
        while self._show():
            pass

    def _show(self) -> bool:
        try:
            output = os.read(self._master, 2**16)
        except BlockingIOError:
            return False
        while output:
            output = output[os.write(1, output) :]
        return True

    def _observe_program(self) -> None:
        if not termios.tcgetattr(self._slave)[_LOCAL_FLAGS] & termios.ICANON:
            self._owns_keys = True
        with suppress(ProcessLookupError):
            if (in_front := os.tcgetpgrp(self._master)) and in_front != os.getsid(in_front):
                self._owns_keys = True

    def _copy_size(self) -> None:
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8)))

    @contextmanager
    def _raw(self) -> Iterator[None]:
        tty.setraw(0, termios.TCSANOW)
        try:
            yield
        finally:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._modes)
