"""The jobs that examine a program: `check`, `profile` and `calibrate`."""
