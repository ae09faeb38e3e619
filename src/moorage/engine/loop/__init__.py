"""The scheduling round."""
