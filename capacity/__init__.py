"""Experiments: the simulated replica, workloads, and simulate, bench, tune and plan."""
