"""How paths are made: random numbers, jump clocks and the Euler step."""
