"""Writers of the files that go back to the user."""
