"""How paths are made: random numbers, time grids, the Euler step and the rollout."""
