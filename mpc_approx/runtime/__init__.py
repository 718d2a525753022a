"""Running on SPU: three parties on one machine, one party per host, and inside SecretFlow."""
