"""Runs that show and measure the library. `make` starts each of them."""
