"""Writes sysfs trees.

`gpu_memory_nodes.xml` is what hwloc 2.15 makes of the tree of `write_gpu_memory_machine`, less the machine's `info`:

    HWLOC_FSROOT=TREE HWLOC_COMPONENTS=linux,stop HWLOC_KEEP_NVIDIA_GPU_NUMA_NODES=1 lstopo --of xml
"""

from pathlib import Path

GPU_MEMORY_XML = Path(__file__).with_name("gpu_memory_nodes.xml")


def write(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{text}\n")


def add_pci(root, address, files, bridge="pci0000:00"):
    write(root / "sys/devices" / bridge / address, files)
    (root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "sys/bus/pci/devices" / address).symlink_to(f"../../../devices/{bridge}/{address}")


def _mask(cpus):
    return f"{sum(1 << cpu for cpu in cpus):08x}"


def _list(cpus):
    return f"{cpus[0]}-{cpus[-1]}" if cpus else ""


def write_gpu_memory_machine(root):
    """As on POWER9: sparse NUMA ids, four threads a core, and each GPU's memory as a NUMA node without CPUs."""
    system = root / "sys/devices/system"
    sockets = {0: range(8), 8: range(8, 16)}
    gpus = {252: ("0004:04:00.0", 0), 253: ("0004:05:00.0", 0), 254: ("0035:03:00.0", 8), 255: ("0035:04:00.0", 8)}
    ids = [*sockets, *gpus]
    write(root, {"proc/meminfo": "MemTotal: 201326592 kB"})
    write(system, {"cpu/online": "0-15", "node/online": "0,8,252-255"})
    for id in ids:
        cpus = sockets.get(id, ())
        distances = (10 if other == id else 40 if {id, other} == sockets.keys() else 80 for other in ids)
        contents = {"cpulist": _list(cpus), "cpumap": _mask(cpus), "distance": " ".join(map(str, distances))}
        write(system / f"node/node{id}", contents | {"meminfo": f"Node {id} MemTotal: {(64 if cpus else 16) << 20} kB"})
        for cpu in cpus:
            core = range(cpu // 4 * 4, cpu // 4 * 4 + 4)
            contents = {"thread_siblings": _mask(core), "thread_siblings_list": _list(core), "core_id": core[0]}
            write(
                system / f"cpu/cpu{cpu}/topology", contents | {"core_siblings": _mask(cpus), "physical_package_id": id}
            )
    for id, (address, socket) in gpus.items():
        contents = {"class": "0x030200", "vendor": "0x10de", "device": "0x1db1", "local_cpus": _mask(sockets[socket])}
        add_pci(root, address, contents, f"pci{address[:7]}")
        write(root / "proc/driver/nvidia/gpus" / address, {"numa_status": f"Node: {id}\nStatus: online"})
