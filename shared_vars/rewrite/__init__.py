"""One op for many variables: rewrites on protos, and the functions and models that use them."""
