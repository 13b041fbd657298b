"""All that the strategies do for Keras 3, so that many replicas train like one device."""
