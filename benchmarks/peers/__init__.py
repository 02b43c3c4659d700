"""What users would run instead, each as a program of its own."""
