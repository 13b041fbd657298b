"""Training on several machines: arrival, then messages between peers, then agreement on a model."""
