"""From a model's files to rows of its matrices."""
