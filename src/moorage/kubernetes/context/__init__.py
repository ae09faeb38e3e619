"""What all parts of the driver share."""
