"""The mixture-of-experts layer across the ranks of a process group."""
