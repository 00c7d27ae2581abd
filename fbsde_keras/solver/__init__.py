"""How a tolerance is reached: training, estimation, and the decisions between them."""
