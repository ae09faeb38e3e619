"""Hardware discovery, and NUMA-aware allocation of the devices and CPUs of one node."""
