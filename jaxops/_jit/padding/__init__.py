"""Padding a jaxpr: reading it as a template with numbers, and running that template on padded arrays."""
