"""What a guest does before its power is cut, and after."""
