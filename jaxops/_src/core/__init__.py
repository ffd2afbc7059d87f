"""What every op is built with: rules, argument checks, dtypes and sharding."""
