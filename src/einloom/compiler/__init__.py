"""Graph to plan. `pipeline.py` lists the passes in order."""
