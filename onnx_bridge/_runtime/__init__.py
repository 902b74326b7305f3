"""Planning and running a model: one evaluator, under stages for a session or under the caller for `to_jax`."""
