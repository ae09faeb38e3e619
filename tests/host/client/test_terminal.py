import os
import select
import subprocess
import termios
from contextlib import contextmanager

from tests.host.support.server import PATIENCE, shell
from tests.support import MOORAGE


class Keyboard:
    def __init__(self, near, process):
        self.near, self.process, self.screen = near, process, b""

    def type(self, keys):
        os.write(self.near, keys)

    def expect(self, text):
        while text not in self.screen:
            assert select.select([self.near], [], [], PATIENCE)[0], self.screen
            self.screen += os.read(self.near, 4096)
        self.screen = self.screen.partition(text)[2]


@contextmanager
def at_a_terminal(server, *command):
    near, far = os.openpty()
    termios.tcsetwinsize(far, (31, 97))
    modes = termios.tcgetattr(far)
    words = ["setsid", "--ctty", *MOORAGE, "run", *command]
    with subprocess.Popen(words, stdin=far, stdout=far, stderr=far, env=server.env) as process:
        try:
            yield Keyboard(near, process)
            assert termios.tcgetattr(far) == modes
        finally:
            process.kill()
            os.close(near)
            os.close(far)


def test_a_program_gets_a_controlling_terminal_that_follows_the_window(host):
    line = 'stty size; read n < /dev/tty; trap "stty size; exit 4" WINCH; echo "hello $n"; while :; do sleep .1; done'
    with at_a_terminal(host, *shell(line)) as keyboard:
        keyboard.expect(b"31 97")
        keyboard.type(b"there\r")
        keyboard.expect(b"hello there")
        termios.tcsetwinsize(keyboard.near, (40, 120))
        keyboard.expect(b"40 120")
        assert keyboard.process.wait() == 4


def test_ctrl_c_cancels_even_a_job_that_ignores_it(host):
    line = "trap '' INT; trap 'echo saving; exit' TERM; sh -c 'echo ready; exec sleep 600'"
    with at_a_terminal(host, *shell(line)) as keyboard:
        keyboard.expect(b"ready")
        keyboard.type(b"\x03")
        keyboard.expect(b"saving")
        assert keyboard.process.wait() == 130
    assert host.client.jobs().jobs[-1].state == "cancelled"


def test_ctrl_c_is_left_to_an_interactive_shell(host):
    with at_a_terminal(host, "bash", "--norc") as keyboard:
        keyboard.type(b"sh -c 'echo $((6 * 7)); exec sleep 600'\r")
        keyboard.expect(b"42\r")
        keyboard.type(b"\x03")
        keyboard.expect(b"^C")
        keyboard.type(b"exit 5\r")
        assert keyboard.process.wait() == 5
