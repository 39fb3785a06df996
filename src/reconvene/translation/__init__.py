"""Has accelerate's and DeepSpeed's own launchers say what they would start, in a short-lived child."""
