"""A forward pass as data. Families write one with `ops`, and backends run it. Nothing here names a device."""
