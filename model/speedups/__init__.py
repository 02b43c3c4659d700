"""Steps that make a copy of the plain model faster for inference. Each changes it in place."""
