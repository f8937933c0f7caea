"""One training step, sharded over the devices, and the choices that make it fast."""
