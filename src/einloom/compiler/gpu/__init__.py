"""Schedules for GPUs, over the stages and the loop IR that the CPU uses. `pipeline.py` lists the passes."""
