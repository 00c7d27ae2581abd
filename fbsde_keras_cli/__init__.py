"""The `fbsde-keras` command. It stands beside the library so that its help needs no TensorFlow."""
