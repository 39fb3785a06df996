"""The former home of `StatusReader`, for two imports in agent/ that are to name `status_file`."""

from reconvene.ipc.status_file import StatusReader as StatusReader
