"""Slurm's commands, as a translation onto `Client`. Each is the module of its name, with `OPTIONS` and `main`."""

COMMANDS = ("sbatch", "srun", "squeue", "sacct", "scancel", "scontrol", "sinfo", "sacctmgr")
VERSION = "22.05.8"
"""The release of Slurm whose manual they follow."""
CLUSTER_NAME = "moorage"
