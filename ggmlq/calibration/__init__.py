"""`calibrate`: running a model to measure what quantizing needs to know of its inputs."""
