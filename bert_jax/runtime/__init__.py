"""Devices, hosts, signals, and every setting that applies to the whole process."""
