"""The `least-fragmentation` node order: go where the cluster's GPUs lose the least value for the tasks to come.

`demand_forecast` learns which tasks those are, `value` and `prices` give the value of a node's free capacity to them,
and `scores` keeps that up to date for every node. Only `order` and `demand_forecast` are loaded until a task asks for
a GPU, as numpy is slow to import.
"""
