"""The five operations: their public functions, their torch operators, and the code that runs them."""
