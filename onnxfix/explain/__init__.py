"""What a runtime's error message means."""
