"""A gang's tasks add up their ranks with torch.distributed.

moorage run --gang --count 2 -- python examples/all_reduce.py
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")  # It reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: {total.item()}")
dist.destroy_process_group()
