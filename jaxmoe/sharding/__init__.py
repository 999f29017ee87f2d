"""ZeRO: how each tensor lies on the mesh, and the collectives that sum and gather it."""
