"""Sums squares on two workers, and prints the sum and the workers' jobs as JSON."""

import json
import os

from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    cluster = SLURMCluster(
        cores=1,
        memory="2GB",
        interface="lo",
        nanny=False,
        log_directory="logs",
        death_timeout=300,
        scheduler_options={"dashboard_address": None},
        worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    with cluster, Client(cluster, timeout=300) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2, timeout=300)
        total = client.submit(sum, client.map(lambda number: number * number, range(100))).result()
        jobs = client.run(lambda: os.environ["MOORAGE_JOB_ID"])
    print(json.dumps({"total": total, "jobs": sorted(jobs.values())}))
