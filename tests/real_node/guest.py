"""A Linux machine with two NUMA nodes, emulated by QEMU. It reaches nothing but the host ports that it is given."""

import subprocess

from tests.kubernetes.support.lab import Process
from tests.real_node.root import cached_root
from tests.support import free_port

ADDRESS = "10.0.2.15"
HOST_ADDRESS = "10.0.2.100"
"""Where the guest finds the host's loopback ports. Both addresses exist only inside QEMU."""
KERNEL_FLAGS = (
    "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet panic=-1 "
    # Emulation is slow: watchdogs and timer checks would fire, and hardening would slow it further.
    "mitigations=off nowatchdog tsc=reliable no_timer_check rcupdate.rcu_cpu_stall_suppress=1 cryptomgr.notests "
    "norandmaps init_on_alloc=0 numa_balancing=disable audit=0 apparmor=0 nvme_core.io_timeout=300"
)
# KVM is never used: inside some virtual machines it opens and then hangs. More TCG threads stall on a busy host.
MACHINE = """
    -accel tcg,thread=single -cpu Nehalem -nodefaults -display none -no-reboot -serial stdio
    -smp 4,sockets=2,threads=1 -m 4G
    -object memory-backend-ram,id=m0,size=2G -numa node,nodeid=0,memdev=m0 -numa cpu,node-id=0,socket-id=0
    -object memory-backend-ram,id=m1,size=2G -numa node,nodeid=1,memdev=m1 -numa cpu,node-id=1,socket-id=1
    -device nvme,drive=root,serial=root -device virtio-rng-pci -device virtio-net-pci,netdev=net,romfile=
"""
CPUS = {0: {0, 1}, 1: {2, 3}}
"""By NUMA node."""


class Guest:
    """It starts to boot at once. `extra_disk` is a file that it can read as /dev/vda."""

    def __init__(self, directory, host_ports, extra_disk=None):
        root, ssh_port = cached_root(), free_port()
        self.registration_port = free_port()
        """Leads to the kubelet's socket for device plugins."""
        network = [
            "user,id=net,restrict=on,ipv6=off",
            f"hostfwd=tcp:127.0.0.1:{ssh_port}-:22",
            f"hostfwd=tcp:127.0.0.1:{self.registration_port}-:8132",
            *(f"guestfwd=tcp:{HOST_ADDRESS}:{port}-cmd:socat - TCP:127.0.0.1:{port},,nodelay" for port in host_ports),
        ]
        command = ["qemu-system-x86_64", *MACHINE.split(), "-netdev", ",".join(network)]
        command += ["-kernel", root / "vmlinuz", "-append", KERNEL_FLAGS]
        command += ["-drive", f"file={root / 'disk.img'},format=raw,if=none,id=root,snapshot=on"]
        if extra_disk:
            command += ["-drive", f"file={extra_disk},format=raw,if=virtio,readonly=on"]
        self.directory = directory
        self.daemons = {}
        self.processes = [Process(command, directory / "console.log", {"TMPDIR": str(directory)})]
        options = {
            "IdentityFile": root / "key",
            "IdentitiesOnly": "yes",
            "BatchMode": "yes",
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": "/dev/null",
            "LogLevel": "error",
            "KexAlgorithms": "curve25519-sha256",
            "ControlPath": directory / "ssh",
        }
        flags = [f"-o{name}={value}" for name, value in options.items()]
        self.ssh = ["ssh", "-F", "none", *flags, "-p", str(ssh_port), "root@127.0.0.1"]

    def wait_until_up(self):
        [qemu] = self.processes
        qemu.wait_for(lambda: "the guest is up" in qemu.log(), 300)
        # A key exchange takes an emulated CPU a second, so all commands share one connection.
        self.processes.append(Process([*self.ssh, "-M", "-N"], self.directory / "ssh.log", {}))
        self.processes[-1].wait_for((self.directory / "ssh").exists)

    def run(self, script, stdin="", seconds=120):
        """Run a shell script as root, and return its output."""
        finished = subprocess.run(self._shell(script), input=stdin, capture_output=True, text=True, timeout=seconds)
        assert finished.returncode == 0, f"{script}: {finished.stdout}{finished.stderr}"
        return finished.stdout

    def write(self, path, text):
        self.run(f"cat >/tmp/new; mv /tmp/new {path}", text)

    def start(self, name, command):
        """Start a daemon, in place of the last of that name. The process that is returned ends when it does."""
        self.stop(name)
        script = f"echo $$ >/run/{name}.pid; GOGC=400 exec taskset 1 {command}"
        self.daemons[name] = Process(self._shell(script), self.directory / f"{name}.log", {})
        return self.daemons[name]

    def stop(self, name):
        if (daemon := self.daemons.pop(name, None)) and daemon.popen.poll() is None:
            self.run(f"read pid </run/{name}.pid; kill -9 $pid")
            daemon.popen.wait(60)

    def kill(self):
        for process in *self.daemons.values(), *self.processes:
            process.kill()

    def _shell(self, script):
        return [*self.ssh, f"set -e; export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin; {script}"]
