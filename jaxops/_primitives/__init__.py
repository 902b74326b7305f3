"""The heavy workloads as named JAX primitives, each with its definition in plain JAX.

Operators bind them, and `_lower` decides how each is computed. They hold no shapes, unless they say so.
"""
