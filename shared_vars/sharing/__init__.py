"""Hands the first device's variables to the others: names, requests, matching, store, creator."""
