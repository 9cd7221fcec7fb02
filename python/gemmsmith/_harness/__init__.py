"""Test data, reference results and timing, shared by the command line and by the scripts in bench/."""
