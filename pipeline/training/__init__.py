"""Training on Ray Train. `api.train` plans a run, and each worker runs `loop.Loop`."""
