"""The pool, the compiled programs, the three stages and the loop that drives them."""
