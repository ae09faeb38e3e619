"""Events of a workload, as dictionaries."""

import json

GPU = "nvidia.com/gpu"


def config(queues, at=0, **partition):
    root = {"name": "root", "submitacl": "*", "queues": queues}
    text = json.dumps({"partitions": [{"name": "default", "queues": [root], **partition}]})
    return {"at": at, "type": "config", "yaml": text}


def node(index, **capacity):
    return {"at": 0, "type": "node", "id": f"n{index}", "capacity": capacity}


def job(index, queue, tasks, at=0, **more):
    return {"at": at, "type": "job", "id": f"j{index}", "queue": queue, "tasks": tasks, **more}


def write_events(events, file):
    file.writelines(json.dumps(event) + "\n" for event in events)
