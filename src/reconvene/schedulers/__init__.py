"""What Slurm, mpirun and Kubernetes tell an agent, and expect of it.

To add a scheduler, give it a module that reads its variables into a `Task`, as `mpi` does, and call that in
`detection.detect`. Whatever the agent must do for it while the job runs goes into `hooks`.
"""
