"""Monte Carlo estimates from a trained policy, and their error bars."""
