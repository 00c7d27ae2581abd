"""A trained policy as functions of any number of states, and as a SavedModel."""
