"""The Keras model, and how its weights are started and trained."""
