"""Find the hardware that this process may use: sysfs, narrowed by its cpuset and cgroup, and NVML for GPUs."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from moorage.devices.hardware import AMD_GPU, Hardware, named, network_resource, parse_bitmap
from moorage.devices.nvml import Nvml
from moorage.model.quantity import MEMORY, UNIT, VCORE
from moorage.model.resources import Resources
from moorage.model.topology import Device, NumaNode

_PCI_NAME = re.compile(r"pci[0-9a-f]+:[0-9a-f]{2}|[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f]")


def discover(nvml: Nvml | None = None, root: Path = Path("/")) -> Hardware:
    """`root` is where `sys` and `proc` are."""
    status = _read(root / "proc/self/status")
    online = _parse_list(_read(root / "sys/devices/system/cpu/online")) or os.sched_getaffinity(0)
    allowed = online & (_parse_list(_field(status, "Cpus_allowed_list")) or online)
    folders = {int(path.name[4:]): path for path in root.glob("sys/devices/system/node/node[0-9]*")}
    homes = {id: _parse_list(_read(folders[id] / "cpulist")) & online for id in sorted(folders)} or {0: online}
    numa = tuple(_numa_node(root, id, folders.get(id), cpus & allowed, len(homes)) for id, cpus in homes.items())

    # Memory without CPUs belongs to GPUs or expanders, and ordinary allocations do not get it.
    allowed_memory = _parse_list(_field(status, "Mems_allowed_list")) or set(homes)
    memory = sum(node.memory for node in numa if homes[node.id] and node.id in allowed_memory)
    capacity = {VCORE: sum(node.cpus for node in numa) * UNIT, MEMORY: memory * UNIT}
    for resource, limit in _cgroup_limits(root):
        capacity[resource] = min(capacity[resource], limit)

    pci = root / "sys/bus/pci/devices"
    devices = [*_visible((nvml or Nvml()).gpus()), *filter(None, map(_pci_device, sorted(pci.glob("*"))))]
    return Hardware(Resources(capacity), numa, tuple(_locate(pci, device, homes) for device in named(devices)))


def rocm_order(root: Path = Path("/")) -> list[str]:
    """The PCI addresses of AMD's GPUs, in the order in which ROCm numbers them: that of the kernel's KFD nodes."""
    addresses = []
    for node in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name)):
        properties = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", _read(node / "properties"))}
        if properties.get("simd_count"):
            domain, location = properties.get("domain", 0), properties.get("location_id", 0)
            addresses.append(f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}")
    return addresses


def _read(path: Path) -> str:
    """Kernels, containers and firmware each leave out some files."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _field(text: str, name: str) -> str:
    match = re.search(rf"\b{name}:[ \t]*(\S+)", text)
    return match[1] if match else ""


def _parse_list(text: str) -> set[int]:
    """Such as `0-3,8`."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for low, high in ranges for number in range(int(low), int(high or low) + 1)}


def _numa_node(root: Path, id: int, folder: Path | None, cpus: set[int], nodes: int) -> NumaNode:
    cores, sockets = [], set()
    unplaced = set(cpus)
    for cpu in sorted(cpus):
        if cpu in unplaced:
            topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
            threads = _parse_list(_read(topology / "thread_siblings_list")) & unplaced | {cpu}
            unplaced -= threads
            cores.append(tuple(sorted(threads)))
            sockets.add(_read(topology / "physical_package_id"))
    socket = sockets.pop() if len(sockets) == 1 else ""
    distances = tuple(map(int, _read(folder / "distance").split())) if folder else ()
    kibibytes = _field(_read((folder or root / "proc") / "meminfo"), "MemTotal")
    return NumaNode(
        id,
        len(cpus),
        tuple(cores),
        socket=int(socket) if socket.isdigit() else None,
        memory=int(kibibytes or 0) * 1024,
        distances=distances if len(distances) == nodes else (),
    )


def _cgroup_limits(root: Path) -> Iterator[tuple[str, int]]:
    """What the process's cgroups and their ancestors allow, in versions 1 and 2."""
    for controllers, path in re.findall(r"^\d+:(.*?):/(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE):
        for relative in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controllers / relative
            memory = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
            if memory.isdigit():
                yield MEMORY, int(memory) * UNIT
            quota, _, period = (_read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us")).partition(" ")
            if quota.isdigit():
                yield VCORE, int(quota) * UNIT // int(period or _read(folder / "cpu.cfs_period_us"))


def _visible(gpus: Sequence[Device]) -> list[Device]:
    """Those that CUDA_VISIBLE_DEVICES leaves to this process, by position in PCI order or by the start of a UUID."""
    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "GPU-").split(",") if name.strip()]
    ids = {gpu.id for index, gpu in enumerate(gpus) if str(index) in names or gpu.id.startswith(tuple(names))}
    return [replace(gpu, links=tuple(link for link in gpu.links if link[0] in ids)) for gpu in gpus if gpu.id in ids]


def _pci_device(folder: Path) -> Device | None:
    if vram := _read(folder / "mem_info_vram_total"):
        return Device("", AMD_GPU, memory=int(vram), model=_read(folder / "product_name"), address=folder.name)
    rdma, ports = (sorted(path.name for path in folder.glob(pattern)) for pattern in ("infiniband/*", "net/*"))
    ports += [path.name for path in folder.glob("virtio*/net/*")]
    resource = network_resource(int(_read(folder / "class") or "0", 16) >> 8, bool(rdma))
    return Device(next(iter(rdma + ports), ""), resource, address=folder.name) if resource else None


def _locate(pci: Path, device: Device, homes: dict[int, set[int]]) -> Device:
    folder = pci / device.address
    stated, nearby = _read(folder / "numa_node"), parse_bitmap(_read(folder / "local_cpus"))
    with_cpus = [id for id, cpus in homes.items() if cpus]
    near = [id for id in with_cpus if any(nearby >> cpu & 1 for cpu in homes[id])]
    if stated.isdigit() and int(stated) in with_cpus:
        near = [int(stated)]
    elif len(with_cpus) == 1:
        near = with_cpus
    elif near == with_cpus:
        near = []  # Firmware did not say, and node 0 would be a guess.
    bridges = tuple(part for part in folder.resolve().parent.parts if _PCI_NAME.fullmatch(part))
    return replace(device, numa=tuple(near), pcie=bridges)
