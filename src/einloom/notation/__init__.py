"""The index notation: parses a spec, solves its sizes and builds its graph."""
