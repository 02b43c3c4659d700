"""One thin script per command. `jobs.cli` gathers them into `rayrcnn`."""
