"""Words for the values of the model."""
