"""Programs that run in the environment under test, on Python 3.6 and later. They import nothing of gpulock."""
