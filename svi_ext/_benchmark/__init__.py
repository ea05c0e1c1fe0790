"""Side-by-side timing, with each contestant in a process of its own."""
