"""One module per row of the benchmark table. `scripts.bench.registry` lists them."""
