"""Functions as data: traced once into graphs, which can be run, analysed and stored."""
