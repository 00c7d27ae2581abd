"""What is learned: Y, Z, R and u as functions of time and state."""
