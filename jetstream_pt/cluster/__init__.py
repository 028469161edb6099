"""Engines in other processes: the hosts of one model, and workers behind one port."""
