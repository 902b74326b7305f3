"""The one pass from a jaxpr to a faster one. `program._lowered` lists its steps."""
