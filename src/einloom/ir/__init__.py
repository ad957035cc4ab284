"""The intermediate representations: dtypes, indices, scalar expressions, graph nodes and loops."""
