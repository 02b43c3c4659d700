"""The CPU engine and its convolution backends."""
