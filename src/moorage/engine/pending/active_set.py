"""The classes that nothing has stopped yet. The first of them is reached by following the top of each heap."""

from heapq import heappop

from moorage.engine.pending.classes import PendingClass, QueueHeap


def activate(pending_class: PendingClass) -> None:
    child = pending_class.leaf
    pending_class.entry = pending_class.key
    child.push(pending_class.key)
    # All the way up: a queue that has emptied can still have its entry when its parent has lost its own.
    while (parent := child.parent) is not None:
        if child.entry is None:
            child.entry = child.key
            parent.push(child.key)
        child = parent


def first_active(root: QueueHeap) -> PendingClass | None:
    queue_heap = root
    while True:
        if heap := queue_heap.heap:
            entry = heap[0]
            item = entry[3]
            if type(item) is QueueHeap:
                if item.entry is entry:
                    queue_heap = item
                    continue
            elif item.pending_class.entry is entry:
                first: PendingClass = item.pending_class
                return first
            heappop(heap)
        elif queue_heap.parent:
            queue_heap.entry, queue_heap = None, queue_heap.parent
        else:
            return None
