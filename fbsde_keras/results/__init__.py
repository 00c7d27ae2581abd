"""What comes back: the solution, its risk figures, its plots and its export."""
