"""Remote execution: Ray Jobs, data uploads and packaging."""
