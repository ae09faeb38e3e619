#!/usr/bin/env python3
"""Set everything up, then run the tests that need a real kubelet, which runs in a QEMU guest.

Arguments go to pytest: `scripts/test_node.py -k gang`. With `--chart`, it builds the image and installs the chart.
"""

import sys

from prepare import passes, prepare

DEBIAN_PACKAGES = {
    "depmod": "kmod",
    "mke2fs": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "qemu-system-x86_64": "qemu-system-x86",
    "socat": "socat",
    "ssh": "openssh-client",
}


def main() -> None:
    prepare(DEBIAN_PACKAGES)
    arguments = [word for word in sys.argv[1:] if word != "--chart"]
    tests = "tests/real_node/chart" if "--chart" in sys.argv else "tests/real_node"
    sys.exit(not passes(["pytest", tests, "--timeout=900", "--durations=5", "-ra", *arguments]))


if __name__ == "__main__":
    main()
