"""The workers of a cluster: their arrival, the messages between them, and their agreement."""
