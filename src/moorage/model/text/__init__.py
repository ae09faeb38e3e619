"""Formatting and parsing of model values as text for people."""
