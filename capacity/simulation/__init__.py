"""Clients, a gateway or a rival, and a fleet of simulated replicas, all in virtual time."""
