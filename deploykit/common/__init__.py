"""What the compiler and the runtime share, and above all the bundle that passes between them."""
