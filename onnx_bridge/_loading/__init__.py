"""From a file to a `Model`."""
