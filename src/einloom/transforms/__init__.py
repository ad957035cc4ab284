"""Graph-to-graph transforms: derivatives, and the transposition of loads."""
