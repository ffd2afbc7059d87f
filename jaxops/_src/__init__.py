"""The implementation. Imports point down: `checking`, `ops`, `numerics`, `core`."""
