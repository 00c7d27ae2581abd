"""What a plain equation and a control problem each add to a solve."""
