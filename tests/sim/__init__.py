"""Seeded simulations that run the product's own distributed logic on a virtual clock. See docs/testing.md."""
