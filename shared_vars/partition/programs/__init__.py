"""The program that the replicas run in place of one device's graph, and how it is built."""
