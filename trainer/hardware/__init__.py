"""Devices and hosts: the mesh, where arrays live, and how several hosts stay in step."""
