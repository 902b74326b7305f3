"""What normalising negative indices costs: `python -m benchmarks.negative_indices`.

Each operator is timed as it is, and again with the helper that normalises indices replaced by one that only
does the rest of its work.
"""
