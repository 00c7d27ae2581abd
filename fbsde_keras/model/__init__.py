"""What is learned: blocks, the policies built from them, and the Keras model."""
