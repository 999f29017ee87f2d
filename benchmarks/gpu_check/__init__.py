"""`make gpu-check`: whether everything works on this machine's GPUs, and how fast it is."""
