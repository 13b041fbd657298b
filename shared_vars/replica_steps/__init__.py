"""Corrects the Keras 3 objects in code that each replica runs on its own rows."""
