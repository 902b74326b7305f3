"""Attention, and the operators that exist to serve it."""
