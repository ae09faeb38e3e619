#!/bin/sh
# srun for a container that has only a shell: it starts this node's tasks, and exits with their highest status.
tasks=${SLURM_TASKS_PER_NODE:-1}
tasks=${tasks%%(*}
while :; do
    case $1 in
        -u | --unbuffered) shift ;;
        --) shift; break ;;
        -*) echo "srun: error: $1 is not possible within a job on Kubernetes; give it to sbatch" >&2; exit 1 ;;
        *) break ;;
    esac
done
[ $# -gt 0 ] || { echo "srun: error: give a command to run" >&2; exit 1; }
export SLURM_NTASKS=$((tasks * SLURM_NNODES)) SLURM_NPROCS=$((tasks * SLURM_NNODES))
if [ "$tasks" = 1 ]; then
    SLURM_LOCALID=0 SLURM_PROCID=$SLURM_NODEID exec "$@"
fi
# These count pods, and programs would take them for the ranks of the tasks.
unset RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE
task=0 highest=0 pids=
trap 'kill $pids 2>/dev/null; wait; exit 143' TERM
while [ $task -lt "$tasks" ]; do
    SLURM_LOCALID=$task SLURM_PROCID=$((SLURM_NODEID * tasks + task)) "$@" &
    pids="$pids $!" task=$((task + 1))
done
for pid in $pids; do
    wait "$pid"
    status=$?
    [ $status -le $highest ] || highest=$status
done
exit $highest
