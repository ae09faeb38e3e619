"""Read-only access to an engine's records. Other packages import nothing else of the engine but its interface.

A reader is a handle on a record. It hands out only the model's values and other readers, and stays safe to read after
its record has left the engine, so a long response may be made in steps. Start from `partitions.PartitionReader`.
"""
