"""Amend nodes and tasks with volumes, devices and placement rules."""
