"""Dynamic resource allocation: the scheduler picks the devices that pods claim."""
