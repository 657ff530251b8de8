"""What the tests of real mounts share."""
