"""Reservations, and what may start beside them."""
