"""What the modules for Flax, Equinox and optax share."""
