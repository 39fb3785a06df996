"""What Slurm, mpirun and Kubernetes tell an agent, and expect of it."""
