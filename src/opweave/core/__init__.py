"""Element types, devices, storages, `Tensor` and the dispatcher."""
