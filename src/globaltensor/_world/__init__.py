"""Who am I, and how do bytes reach another rank."""
