"""Which GPUs anyone's binaries cover. Nothing that is inspected is loaded, run or unpacked."""
