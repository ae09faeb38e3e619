"""Checks the readers against public files, which the repository may not hold. It exits 1 if a count differs.

    python -m benchmarks.public_files DIRECTORY

Each file is looked for anywhere under DIRECTORY. The machines are from the tests of open-mpi/hwloc. The traces are from
the Parallel Workloads Archive, alibaba/clusterdata, siasosp23/artifacts and S-Lab-System-Group/HeliosArtifact (Philly),
felivalencia3/mini-compute-simulator (Helios), NREL/eagle-jobs and ubccr-slurm-simulator/slurm_sim_tools.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from moorage.devices.hardware import AMD_GPU, NIC, RDMA
from moorage.devices.hwloc import read_hwloc
from moorage.model.events import Submit
from moorage.model.quantity import GPU
from moorage.simulator.input.detect import read_workload
from moorage.simulator.input.traces.nodes import read_nodes

MACHINES = {  # file: (NUMA nodes, CPUs, devices by type and node)
    "nvidiaDGX2.xml": (2, 4, {(GPU, 0): 8, (GPU, 1): 8}),
    "power8gpudistances.xml": (2, 16, {(GPU, 0): 2, (GPU, 1): 2}),
    "nvidiagpunumanodes.xml": (8, 32, {(GPU, 0): 3, (GPU, 8): 3}),
    "192em64t-24n8c2t.xml": (24, 384, {(NIC, 0): 2, (NIC, 4): 4, (RDMA, 6): 1}),
    "24em64t-2n6c2t-pci.xml": (2, 24, {(GPU, 0): 1, (GPU, 1): 2, (RDMA, 0): 1, (NIC, 0): 2}),
    "32em64t-2n8c2t-pci-normalio.xml": (2, 32, {(GPU, 0): 1, (GPU, 1): 2, (AMD_GPU, 1): 1, (RDMA, 1): 1, (NIC, 1): 2}),
    "16intel64-manyVFs.xml": (2, 16, {(NIC, 0): 9, (RDMA, 0): 2, (NIC, 1): 6, (RDMA, 1): 1}),
    "28intel64-2p2g7c-CoDgroups.v1tov2.xml": (4, 28, {(NIC, 0): 2}),
}
TRACES = {  # file: jobs, gangs, rows left out
    "KTH-SP2-1996-2.1-cln.swf.gz": (28_467, 0, 9),
    "openb_pod_list_gpuspec33.csv": (7255, 0, 897),
    "openb_pod_list_multigpu50.csv": (9061, 0, 0),
    "philly.csv.gz": (82_247, 289, 0),
    "helios_venus_2vc_sept.csv": (1867, 875, 0),
    "sample_eagle_data.csv": (1000, 503, 0),
    "sacct_dump2101.log": (6, 0, 9),
    "sacct_dump2110.log": (5, 0, 2),
    "sacct_submitline_multiline.log": (6, 1, 7),
}
NODE_LISTS = {"openb_node_list_gpu_node.csv": (1213, 6212), "philly_vc.csv": (352, 2816)}  # file: nodes, GPUs


def count_machine(path):
    found = read_hwloc(path)
    devices = Counter((device.resource, *device.numa) for device in found.devices)
    return len(found.numa), found.capacity["vcore"] // 1000, devices


def count_trace(path):
    workload = read_workload(path)
    jobs = [event for event in workload.events if isinstance(event, Submit)]
    return len(jobs), sum(job.gang for job in jobs), sum(skipped.rows for skipped in workload.skipped)


def count_nodes(path):
    nodes = read_nodes([str(path)])
    return len(nodes), sum(len(node.devices) for node in nodes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    paths = {path.name: path for path in parser.parse_args().directory.rglob("*")}
    agree = []
    for count, files in (count_machine, MACHINES), (count_trace, TRACES), (count_nodes, NODE_LISTS):
        for name, expected in files.items():
            if name in paths:
                found = count(paths[name])
                agree.append(found == expected)
                print(f"{name}: {'as expected' if agree[-1] else f'expected {expected}, found {found}'}")
            else:
                print(f"{name}: not found")
    return not (agree and all(agree))


if __name__ == "__main__":
    sys.exit(main())
