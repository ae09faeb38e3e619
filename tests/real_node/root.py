"""The guest's disk, kernel and ssh key. They are built once for each recipe, into the user's cache directory."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.real_node import images
from tests.support import PROJECT
from tests.support.tools import tool

HERE = Path(__file__).parent
FILES = HERE / "root_files"
PACKAGES = [
    "busybox-static",
    "containerd",
    "containernetworking-plugins",
    "dropbear-bin",
    "iptables",
    "linux-image-cloud-amd64",
    "mount",
    "runc",
    "socat",
]
KUBERNETES_PROGRAMS = ["kubelet", "kube-proxy"]
BUSYBOX_IMAGE = "localhost/busybox:1"
# Packages are only unpacked, so the links that their install scripts would make are missing.
LINKS = {
    "bin/sh": "busybox",
    "sbin/init": "/bin/busybox",
    "usr/sbin/iptables": "xtables-nft-multi",
    "usr/sbin/iptables-restore": "xtables-nft-multi",
    "usr/sbin/iptables-save": "xtables-nft-multi",
}


def run(*command):
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, f"exit status {finished.returncode}: {finished.stdout}{finished.stderr}"
    return finished.stdout


def unpack_debian(packages, directory, *options):
    """Unpack Debian 12's packages and all that they depend on. No install script runs, which needs no privileges."""
    mode = "root" if os.geteuid() == 0 else "chrootless"
    options = f"--mode={mode}", "--variant=extract", "--architectures=amd64", "--format=directory", *options
    run("mmdebstrap", *options, f"--include={','.join(packages)}", "bookworm", directory)


def cached_root():
    """The directory that holds `disk.img`, `vmlinuz` and `key`."""
    recipe = [Path(__file__), Path(images.__file__), *map(tool, KUBERNETES_PROGRAMS), *sorted(FILES.rglob("*"))]
    digest = hashlib.sha256()
    for file in filter(Path.is_file, recipe):
        digest.update(file.name.encode() + file.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moorage" / "real-node"
    directory = cache / digest.hexdigest()[:16]
    if not directory.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = _build(Path(scratch))
            if not directory.exists():  # Another run may have been quicker.
                built.rename(directory)
    return directory


def _build(scratch):
    root, built, conda = scratch / "root", scratch / "built", scratch / "conda"
    unpack_debian(PACKAGES, root)
    run(sys.executable, PROJECT / "scripts/conda_tools.py", conda, "coredns")
    shutil.copytree(FILES, root, dirs_exist_ok=True)
    for directory in built, root / "usr/local/bin", root / "root/.ssh":
        directory.mkdir(mode=0o755, parents=True)
    for program in *map(tool, KUBERNETES_PROGRAMS), conda / "bin/coredns":
        shutil.copy(program, root / "usr/local/bin")
    for link, target in LINKS.items():
        (root / link).symlink_to(target)
    [kernel] = (root / "boot").glob("vmlinuz-*")
    run("depmod", "--basedir", root, kernel.name.removeprefix("vmlinuz-"))
    kernel.rename(built / "vmlinuz")
    run("ssh-keygen", "-t", "ed25519", "-N", "", "-C", "", "-f", built / "key")
    (built / "key.pub").rename(root / "root/.ssh/authorized_keys")
    _write_images(root / "bin/busybox", scratch / "image", root / "root/images.tar")
    run("mke2fs", "-t", "ext4", "-O", "^has_journal", "-d", root, built / "disk.img", "4G")
    return built


def _write_images(busybox, directory, archive):
    for name in "bin", "tmp":
        (directory / name).mkdir(parents=True)
    shutil.copy(busybox, directory / "bin")
    # This shell finds the other applets by itself.
    for applet in "sh", "sleep", "echo":
        (directory / "bin" / applet).symlink_to("busybox")
    configs = {BUSYBOX_IMAGE: {"Env": ["PATH=/bin"]}, "localhost/pause:1": {"Entrypoint": ["/bin/sleep", "999999"]}}
    images.write_archive(archive, [images.layer(directory)], configs)
